"""Checking a mixed model's rows, and reducing them to what its criterion reads."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxtree.data.statuses import OK_CODE
from jaxtree.mixed.kernels.blocks import invert
from jaxtree.mixed.kernels.coordinates import (
    compute_cross_products,
    orthonormalise,
    orthonormalise_by_leaf,
    reduce_rows,
)
from jaxtree.mixed.kernels.errors import FitError
from jaxtree.mixed.kernels.random_effects import Grouped, build_system, sum_cluster_products
from jaxtree.mixed.kernels.responses import Response, choose_shape_start, read_response
from jaxtree.mixed.kernels.segments import sum_by_cluster
from jaxtree.mixed.kernels.structure import (
    ONES,
    ClusterProfile,
    Diagnostics,
    GeneralisedData,
    LinearData,
    MixedRows,
    Prepared,
    Structure,
)
from jaxtree.ops.backend import AnyArray, map_datasets
from jaxtree.ops.linalg import MAX_UNROLLED_SIZE
from jaxtree.ops.ragged import reduce_lanes
from jaxtree.optimize.factorizations import get_diagonal
from jaxtree.runtime.compilation import jit

_MIN_CLUSTER_SIZE = 1e-3  # of a cluster's information, relative to the average
_MAX_MAGNITUDE = 1e100
_MIN_RESIDUAL_VARIANCE = 1e-16  # of leaves that fit the response exactly, in the fitting coordinates


class RowReader:
    """One dataset's columns, with 0 in the rows that are incomplete."""

    def __init__(self, rows: MixedRows) -> None:
        table = rows.table
        self.table = table
        is_present = [column == column for column in table] if self.is_narrow else [(table == table).all(0)]
        is_present += [codes >= 0 for codes in (*rows.codes, rows.leaf) if codes is not None]
        is_complete = reduce(operator.and_, is_present, lax.iota(np.int32, table.shape[1]) < rows.lengths)
        self.is_complete = lax.optimization_barrier(is_complete)

    @property
    def is_narrow(self) -> bool:
        return len(self.table) <= MAX_UNROLLED_SIZE

    def read_column(self, index: int | None) -> Array:
        if index is None or index == ONES:
            return jnp.ones(len(self.is_complete))
        return jnp.where(self.is_complete, self.table[index], 0)

    def read_matrix(self, indices: Sequence[int]) -> Array:
        if 0 < len(indices) <= MAX_UNROLLED_SIZE:
            return jnp.stack([self.read_column(index) for index in indices])
        selected = np.array(indices, int)
        return jnp.where((selected == ONES)[:, None], 1, jnp.where(self.is_complete, self.table[selected], 0))


class _RandomDesign(NamedTuple):
    grouped: Grouped
    transforms: list[Array]
    cluster_counts: list[Array]


def _build_random_design(
    reader: RowReader, rows: MixedRows, weights: Array, total_weight: Array, structure: Structure
) -> _RandomDesign:
    """Correlated effects may be mixed freely. They are scaled so that an average cluster's Z'WZ is I."""
    is_counted = weights > 0
    design = _RandomDesign(Grouped([], [], rows.pairs), [], [])
    for factor, indices, all_codes in zip(structure.factors, structure.z, rows.codes, strict=True):
        codes = jnp.where(is_counted, all_codes, 0)
        cluster_count = (jnp.zeros(factor.levels, np.int32).at[codes].max(is_counted.astype(np.int32))).sum()
        terms = [term.tolist() for term in np.split(indices, np.cumsum(factor.blocks)[:-1])]
        columns, transforms = zip(
            *(
                orthonormalise(reader.read_matrix(term), weights, total_weight, term[0] == ONES)
                for term in terms
            ),
            strict=True,
        )
        scale = jnp.sqrt(cluster_count / total_weight)
        design.grouped.z.append(jnp.where(is_counted, scale * jnp.concatenate(columns), 0))
        design.grouped.codes.append(codes)
        design.transforms.append(scale * jax.scipy.linalg.block_diag(*transforms))
        design.cluster_counts.append(cluster_count)
    return design


def _find_row_errors(
    reader: RowReader, response: Response, given_weights: Array
) -> tuple[list[tuple[int | Array, Array]], Array]:
    """Return the code and mask of each error in single rows, and whether the response is constant."""
    is_counted = response.weights > 0
    extremes = [
        -given_weights,
        response.is_invalid & reader.is_complete,
        jnp.where(is_counted, response.y, -np.inf),
        jnp.where(is_counted, -response.y, -np.inf),
    ]
    magnitudes = abs(reader.read_matrix(range(len(reader.table))))
    largest = reduce_rows([*extremes, *(magnitudes if reader.is_narrow else [])], lax.max, -np.inf)
    is_infinite = (jnp.stack(largest[4:]) if reader.is_narrow else magnitudes.max(1)) > _MAX_MAGNITUDE
    errors = [
        (FitError.INFINITE_VALUE.encode(is_infinite.argmax()), is_infinite.any()),
        (FitError.NEGATIVE_WEIGHT, largest[0] > 0),
        (FitError.INVALID_RESPONSE, largest[1] > 0),
    ]
    return errors, largest[2] == -largest[3]


def _find_cluster_errors(
    cluster_counts: Sequence[Array], row_count: Array, structure: Structure
) -> list[tuple[int | Array, Array]]:
    errors = []
    for index, (factor, count) in enumerate(zip(structure.factors, cluster_counts, strict=True)):
        errors.append((FitError.ONE_CLUSTER.encode(index), count < 2))
        if not structure.family:
            errors.append((FitError.TOO_MANY_CLUSTERS.encode(index), count >= row_count))
            errors.append((FitError.TOO_MANY_EFFECTS.encode(index), count * max(factor.blocks) >= row_count))
    return errors


def _prepare_dataset(rows: MixedRows, warm_predictor: Array | None, structure: Structure) -> Prepared:
    family = structure.family
    reader = RowReader(rows)
    given_weights = jnp.where(reader.is_complete, reader.read_column(structure.weights), 0)
    failures = reader.read_column(structure.failures)
    response = read_response(reader.read_column(structure.response), failures, given_weights, structure)
    y = response.y
    weights = response.weights
    is_counted = weights > 0
    offset = sum(map(reader.read_column, structure.offsets), jnp.zeros_like(y))
    target = jnp.where(is_counted, response.linearised - offset, 0)
    working_weights = jnp.where(is_counted, weights * response.information, 0) if family else weights
    terms = [is_counted, reader.is_complete, working_weights, jnp.where(is_counted, response.log_constant, 0)]
    row_count, complete_count, total_weight, constant, *sums = reduce_rows(
        terms + [weights, weights * y, weights * offset] * bool(family)
    )

    columns = jnp.concatenate([reader.read_matrix(structure.x), target[None]])
    if rows.leaf is None:
        columns, transform = orthonormalise(
            columns, working_weights, total_weight, structure.x[:1] == (ONES,)
        )
    else:
        columns, transform = orthonormalise_by_leaf(
            columns, rows.leaf, working_weights, total_weight, structure
        )
    grouped, z_transforms, cluster_counts = _build_random_design(
        reader, rows, working_weights, total_weight, structure
    )

    columns, grouped = lax.optimization_barrier((columns, grouped))  # many sums read them

    data: LinearData | GeneralisedData
    if family:
        x = jnp.where(is_counted, columns[:-1], 0)
        valid_offset = jnp.where(is_counted, offset, family.compute_predictor(jnp.full((), 0.5)))
        data = GeneralisedData(x, grouped, y, weights, valid_offset, [abs(z).max(1) for z in grouped.z])
        cluster_sizes = _sum_cluster_sizes([], grouped, working_weights, structure)
        weight_sum, y_sum, offset_sum = sums
        constant_predictor = jnp.full_like(
            y, family.compute_predictor(y_sum / weight_sum) - offset_sum / weight_sum
        )
        predictors = [target, constant_predictor, target if warm_predictor is None else warm_predictor]
        projected = (
            jnp.concatenate([jnp.stack(predictors), *grouped.z]) * (working_weights / total_weight) @ x.T
        )
        coefficients, effect_shifts = jnp.split(projected, [len(predictors)])
        residual_variance = total_weight / weight_sum / transform[-1, -1] ** 2
        shape_parameters = choose_shape_start(response, residual_variance, structure)
        start = jnp.hstack([coefficients, jnp.tile(shape_parameters, (len(predictors), 1))])
    else:
        data = _reduce_linear_rows(columns, transform, grouped, weights, row_count, structure)
        if rows.leaf is not None:
            data = data._replace(squares=data.squares.at[-1, -1].add(_MIN_RESIDUAL_VARIANCE * total_weight))
        cluster_sizes = _sum_cluster_sizes(data.system.blocks, grouped, weights, structure)
        start = _estimate_variances_by_moments(cluster_sizes, data)
        effect_shifts = None

    row_errors, is_constant = _find_row_errors(reader, response, given_weights)
    errors = [
        (FitError.NO_DATA, rows.lengths == 0),
        *row_errors,
        (FitError.NO_COMPLETE_ROW, row_count == 0),
        *_find_cluster_errors(cluster_counts, row_count, structure),
        (FitError.CONSTANT_RESPONSE, is_constant),
        (FitError.EXACT_FIT, (transform[-1, -1] == 0) & (not family)),
    ]
    diagnostics = Diagnostics(
        error_code=reduce(
            lambda later, error: jnp.where(error[1], error[0], later), errors[::-1], jnp.array(OK_CODE)
        ),
        row_count=row_count.astype(int),
        incomplete_count=rows.lengths - complete_count.astype(int),
        cluster_counts=cluster_counts,
        deviance_constant=-2 * constant,
        transform=transform,
        z_transforms=z_transforms,
        z_moments=[compute_cross_products(z, jnp.ones_like(y)) / row_count for z in grouped.z],
        total_weight=total_weight,
        profile=_profile_clusters(cluster_sizes, cluster_counts),
        start=start,
        effect_shifts=effect_shifts,
        level_weights=response.level_weights,
    )
    return Prepared(diagnostics, data)


def _reduce_linear_rows(
    columns: Array, transform: Array, grouped: Grouped, weights: Array, row_count: Array, structure: Structure
) -> LinearData:
    is_aliased = get_diagonal(transform)[:-1] == 0
    squares = compute_cross_products(columns, weights) + jnp.diag(jnp.append(is_aliased, False))
    sides = [
        sum_by_cluster(z[:, None] * (columns * weights), codes, factor.levels)
        for z, codes, factor in zip(grouped.z, grouped.codes, structure.factors, strict=True)
    ]
    system = build_system(structure.factors, structure.is_nested, grouped, weights)
    return LinearData(system, sides, squares, (~is_aliased).sum(), row_count)


def _sum_cluster_sizes(
    known_blocks: Sequence[Array], grouped: Grouped, weights: Array, structure: Structure
) -> list[Array]:
    """Per factor, each cluster's Z'WZ. `known_blocks` hold those of the first factors."""
    sizes = [block[:, : len(block)] for block in known_blocks]
    for factor, z, codes in list(zip(structure.factors, grouped.z, grouped.codes, strict=True))[len(sizes) :]:
        sizes.append(sum_cluster_products(factor.levels, z, len(z), weights, codes))
    return sizes


def _profile_clusters(cluster_sizes: Sequence[Array], cluster_counts: Sequence[Array]) -> ClusterProfile:
    """A cluster's size is its information about one effect when the other effects are unknown."""
    profiles = [jnp.zeros((3, 0))]
    for blocks, count in zip(cluster_sizes, cluster_counts, strict=True):
        inverse = invert(blocks / _MIN_CLUSTER_SIZE + np.eye(len(blocks))[..., None])[1]
        sizes = 1 / jnp.stack([inverse[i, i] for i in range(len(blocks))])  # 1 for an empty cluster
        log_sum, total, squares = reduce_lanes([jnp.log(sizes), sizes, sizes**2])
        typical_size = jnp.exp(log_sum / count)
        imbalance = (squares / total / typical_size) ** (1 / len(blocks))
        profile = [jnp.full_like(total, count), _MIN_CLUSTER_SIZE * typical_size, imbalance]
        profiles.append(jnp.stack(profile))
    return ClusterProfile(*jnp.concatenate(profiles, axis=1))


def _estimate_variances_by_moments(cluster_sizes: Sequence[Array], data: LinearData) -> Array:
    """Each random effect's relative variance, by analysis of variance of the least-squares residuals."""
    between_squares = [jnp.zeros(0)]
    between_df = [jnp.zeros(0)]
    for blocks, sides in zip(cluster_sizes, data.sides, strict=True):
        sizes = jnp.stack([blocks[i, i] for i in range(len(blocks))])
        between_squares.append(jnp.where(sizes > 0, sides[:, -1] ** 2 / sizes, 0).sum(1))
        between_df.append((sizes > 0).sum(1))
    explained = jnp.concatenate(between_squares)
    df = jnp.concatenate(between_df)
    total = data.squares[-1, -1]
    within = jnp.maximum(total - explained.sum(), 0.02 * (total - explained.max(initial=0)))
    return explained / df / (within / jnp.maximum(data.row_count - df.sum(), data.row_count / 10)) - 1


@partial(jit, static_argnames=("structure", "capacity"))
def prepare_datasets(
    rows: MixedRows,
    structure: Structure,
    warm_predictor: Float[AnyArray, "datasets rows"] | None = None,
    capacity: int = 0,
) -> Prepared:
    """Rows with a missing value or a negative code get no weight. A linear model reads the rows only here.

    A generalised model's warm start has the coefficients that best reproduce `warm_predictor`. The result is
    padded to `capacity` datasets, with an error code in the padding.
    """

    def pad_datasets(leaf: Array) -> Array:
        widths = [(0, max(capacity - len(leaf), 0), 0), *[(0, 0, 0)] * (leaf.ndim - 1)]
        return lax.pad(leaf, np.array(FitError.NO_DATA, leaf.dtype), widths)

    prepared = map_datasets(
        partial(_prepare_dataset, structure=structure), rows, warm_predictor, row_count=rows.table.shape[-1]
    )
    return jax.tree.map(pad_datasets, prepared)
