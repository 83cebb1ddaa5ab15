"""A model tree's regression on held-out rows, with separate coefficients for each of some groups of rows."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxtree.data.columns import Column, Variable
from jaxtree.mixed.design import Design, Leaves
from jaxtree.mixed.estimation import estimate_with_effects
from jaxtree.mixed.groups import to_integer_codes
from jaxtree.mixed.inference import compute_satterthwaite_df
from jaxtree.mixed_trees.leaf_fits import LEAF_COLUMN, LeafFits
from jaxtree.ops.segments import concatenate_ranges, get_segment_ids
from jaxtree.runtime.batching import call_in_batches
from jaxtree.runtime.compilation import jit
from jaxtree.runtime.execution import select_execution
from jaxtree.runtime.shapes import ceil_power_of_two
from jaxtree.stats.families import Family
from jaxtree.stats.shape_families import get_shape_family

_CHUNK_SIZE = 32  # datasets
_SCORE_BATCH_SIZE = 1 << 14
ALIAS_TOLERANCE = 1e-6


class GroupFits(NamedTuple):
    """Fits are the first axis. Coefficients are those of each group in turn, without the global ones."""

    status: np.ndarray
    is_fitted: np.ndarray
    is_converged: np.ndarray
    null_basis: np.ndarray  # (fits, coefficients, directions) that leave the fitted values unchanged
    coefficients: np.ndarray  # (fits, coefficients)
    model_df: np.ndarray  # (fits, coefficients)
    model_covariance: np.ndarray
    robust_covariance: np.ndarray


class _ModelMatrix(NamedTuple):
    """The rows that the fits used, without the zeros under the other groups' coefficients."""

    rows: np.ndarray  # indices into the design
    fit_of_row: np.ndarray
    values: np.ndarray  # (rows, regressors)
    indices: np.ndarray  # (rows, regressors) into the flattened coefficients of all fits


def fit_groups(
    design: Design,
    local: Collection[int],
    fits: np.ndarray,
    group_of_row: np.ndarray,
    group_count: int,
    unit_of_row: np.ndarray,
    score_scales: np.ndarray,
) -> GroupFits:
    """Fit the datasets `fits` of `design`, with the `local` coefficients separate in each group.

    Args:
        design: The model and the data.
        local: Indices of the design's regressors.
        fits: Sorted indices of datasets.
        group_of_row: For all rows of the design, from 0; NaN for a row that is left out.
        group_count: An upper bound on the number of groups.
        unit_of_row: The independent units of the robust covariance. No two datasets share a number.
        score_scales: Each row's small-sample factor for its score.
    """
    labels = tuple(f"leaf {index}" for index in range(group_count))
    grouped_design = design.with_leaves(
        Leaves(LEAF_COLUMN, labels, tuple(local)), Column(Variable(LEAF_COLUMN), group_of_row)
    )
    chunk_size = min(ceil_power_of_two(len(design.lengths)), _CHUNK_SIZE)
    result = LeafFits(fits, grouped_design, *estimate_with_effects(grouped_design, fits, chunk_size))
    estimates = result.estimates
    covariance = estimates.basis.mT @ estimates.covariance @ estimates.basis
    matrix = _build_model_matrix(result, group_of_row)
    meat = _sum_score_products(result, matrix, unit_of_row, score_scales)
    count = group_count * len(local)
    with np.errstate(divide="ignore", invalid="ignore"):
        model_df = compute_satterthwaite_df(grouped_design, estimates, estimates.basis)
    return GroupFits(
        status=estimates.status,
        is_fitted=estimates.fitted,
        is_converged=estimates.converged,
        null_basis=_compute_null_basis(matrix, estimates.is_estimable)[:, :count],
        coefficients=estimates.coefficients[:, :count],
        model_df=model_df[:, :count],
        model_covariance=covariance[:, :count, :count],
        robust_covariance=covariance[:, :count] @ meat @ covariance[:, :, :count],
    )


def _read_rows(values: np.ndarray | jax.Array | None, rows: np.ndarray) -> np.ndarray:
    return np.ones(len(rows)) if values is None else np.asarray(values, float)[rows]


def _build_model_matrix(result: LeafFits, group_of_row: np.ndarray) -> _ModelMatrix:
    fits, design, estimates, _ = result
    rows = concatenate_ranges(design.first_rows[fits], design.lengths[fits])
    fit_of_row = get_segment_ids(design.lengths[fits])
    is_used = ~np.isnan(group_of_row[rows]) & estimates.fitted[fit_of_row]
    rows = rows[is_used]
    fit_of_row = fit_of_row[is_used]
    width = len(design.x)
    values = np.column_stack([_read_rows(regressor.values, rows) for regressor in design.plain_x])
    indices = design.arrange_by_leaf(np.arange(width))[group_of_row[rows].astype(int)]
    return _ModelMatrix(rows, fit_of_row, values, indices + width * fit_of_row[:, None])


def _compute_cross_products(
    values: np.ndarray, indices: np.ndarray, unit_of_row: np.ndarray, fit_count: int, width: int
) -> np.ndarray:
    """Sum the rows of `values` by unit, and return each fit's cross-product: (fits, width, width)."""
    units = np.broadcast_to(unit_of_row[:, None], values.shape)
    shape = (unit_of_row.max(initial=0) + 1, fit_count * width)
    by_unit = sparse.csr_array((values.ravel(), (units.ravel(), indices.ravel())), shape)
    products = (by_unit.T @ by_unit).tocoo()
    result = np.zeros((fit_count * width, width))
    result[products.row, products.col % width] = products.data
    return result.reshape(fit_count, width, width)


def _compute_null_basis(matrix: _ModelMatrix, is_kept: np.ndarray) -> np.ndarray:
    """Column j is the dropped coefficient j less its regression on the kept ones; 0 if j was kept.

    A kept coefficient absorbs the dropped ones that it is aliased with, as the intercept absorbs the
    treatment effect in a group of treated rows.
    """
    fit_count, width = is_kept.shape
    has_alias = (~is_kept.ravel()[matrix.indices] & (matrix.values != 0)).any(1)
    fits = np.unique(matrix.fit_of_row[has_alias])
    basis = np.eye(width) * ~is_kept[:, None]
    if not len(fits):
        return basis
    rows = np.flatnonzero(np.isin(matrix.fit_of_row, fits))
    gram = _compute_cross_products(matrix.values[rows], matrix.indices[rows], rows, fit_count, width)[fits]
    norms = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))
    norms = np.where(norms > 0, norms, 1)
    kept = is_kept[fits]
    kept_rows = gram / (norms[:, :, None] * norms[:, None]) * kept[:, :, None]
    slopes = np.linalg.solve(kept_rows * kept[:, None] + basis[fits], kept_rows * ~kept[:, None])
    basis[fits] -= np.where(abs(slopes) > ALIAS_TOLERANCE, slopes, 0) * norms[:, None] / norms[:, :, None]
    return basis


def _sum_score_products(
    result: LeafFits, matrix: _ModelMatrix, unit_of_row: np.ndarray, score_scales: np.ndarray
) -> np.ndarray:
    """The cross-product of the units' scores in each fit: (fits, coefficients, coefficients).

    Residuals that are conditional on the random effects give the scores of the marginal model.
    """
    fits, design, estimates, effects = result
    rows, fit_of_row, x, indices = matrix
    read = partial(_read_rows, rows=rows)
    predictor = (x * estimates.coefficients.ravel()[indices]).sum(1)
    predictor += sum(read(offset.values) for offset in design.offsets)
    for grouping, (modes, _) in zip(design.groupings, effects, strict=True):
        row_modes = modes[fit_of_row, to_integer_codes(np.asarray(grouping.clusters.codes)[rows])]
        predictor += sum(read(z.values) * row_modes[:, j] for j, z in enumerate(grouping.z))

    response = read(design.responses[0].values)
    weights = read(design.weights.values if design.weights else None)
    if len(design.responses) == 2:
        trials = response + read(design.responses[1].values)
        response = response / trials
        weights = weights * trials
    values = np.ones(len(rows)) if estimates.family_values is None else estimates.family_values[fit_of_row, 0]
    slopes = _compute_slopes(design.model.family, response, predictor, 1 / values)
    scores = slopes * weights * score_scales[rows] / estimates.sigma[fit_of_row] ** 2
    return _compute_cross_products(x * scores[:, None], indices, unit_of_row[rows], len(fits), len(design.x))


@partial(jit, static_argnames="family")
def _compute_family_slopes(
    response: jax.Array, predictor: jax.Array, shape: jax.Array, family: Family
) -> jax.Array:
    if shape_family := get_shape_family(family):
        return shape_family.compute_score(response, predictor, shape[None])[0]
    return family.compute_score(response, predictor)[0]


def _compute_slopes(
    family: Family | None, response: np.ndarray, predictor: np.ndarray, shape: np.ndarray
) -> np.ndarray:
    """The derivative of each row's log-likelihood by its linear predictor; a Gaussian variance is 1."""
    if family is None or not len(response):
        return response - predictor
    with select_execution([]).scope():
        return call_in_batches(
            partial(_compute_family_slopes, family=family), _SCORE_BATCH_SIZE, response, predictor, shape
        )
