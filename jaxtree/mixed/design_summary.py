"""What marginal means, type III tests and R squared need to know of the training rows."""

from typing import NamedTuple

import numpy as np

from jaxtree.data.batch import Datasets
from jaxtree.data.columns import Column, Variable
from jaxtree.formula.evaluation import get_definition
from jaxtree.formula.expressions import Expression
from jaxtree.formula.model_matrix import Regressor, build_regressors
from jaxtree.formula.signatures import Arguments
from jaxtree.mixed.design import Design
from jaxtree.mixed.training import TrainingRows
from jaxtree.ops.segments import get_segment_offsets, reduce_segments, sum_segments

_ROUNDING = 1e-8  # of a regression coefficient between columns of length 1


class Predictors(NamedTuple):
    """The columns of the data that the fixed effects and offsets read."""

    factors: dict[str, tuple[Variable, np.ndarray]]  # each with the codes of the levels in use
    covariates: dict[str, Variable]


def list_fixed_variables(design: Design) -> list[Expression]:
    """Return the variables of the fixed terms, and the offsets."""
    return list(dict.fromkeys([*(v for term in design.formula.fixed for v in term), *design.offset_terms]))


def list_predictors(design: Design) -> Predictors:
    """A numeric column that the formula makes a factor of is a factor."""
    factors = {}
    other_variables = {}
    for term in list_fixed_variables(design):
        variable = design.frame[term].variable
        source = term
        while source.is_call("factor", "as.factor", "relevel"):
            source = Arguments(source)["x"]
        if source.kind == "name" and term in design.codings:
            factors.setdefault(source.text, (variable, np.flatnonzero(design.codings[term].patterns.any(0))))
        learnt_variables = {v.name: v for v in get_definition(term, variable).variables}
        other_variables |= {name: learnt_variables.get(name, Variable(name)) for name in term.names()}
    for name, variable in other_variables.items():
        if variable.categorical:
            factors.setdefault(name, (variable, np.arange(len(variable.levels))))
    return Predictors(factors, {name: v for name, v in other_variables.items() if name not in factors})


def summarise_covariates(design: Design, datasets: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Return (datasets, covariates, 2): a covariate's two values if it has only two, else its mean twice.

    `is_used` marks the fitted rows among those of the sorted `datasets`.
    """
    counts = sum_segments(is_used.astype(int), design.lengths[datasets])
    names = list_predictors(design).covariates
    summaries = np.zeros((len(datasets), len(names), 2))
    for index, name in enumerate(names):
        values = np.asarray(design.select_rows(design.sources[name], datasets).values)[is_used].astype(float)
        is_present = ~np.isnan(values)  # ifelse may keep a row that lacks the column
        present_counts = np.maximum(sum_segments(is_present.astype(int), counts), 1)
        means = sum_segments(np.where(is_present, values, 0), counts) / present_counts
        low, high = (reduce_segments(extreme, values, counts) for extreme in (np.fmin, np.fmax))
        is_between = (values > low.repeat(counts)) & (values < high.repeat(counts))
        has_more_values = reduce_segments(np.logical_or, is_between, counts)
        summaries[:, index] = np.where(has_more_values, means, [low, high]).T
    return summaries


def compute_null_spaces(training: TrainingRows, estimable: np.ndarray) -> np.ndarray:
    """Return (datasets, p, most aliased): for each aliased column, a combination of columns that is zero.

    The thresholds of an ordinal model absorb its intercept, which so counts as such a combination.
    """
    counts = np.bincount(training.part, minlength=len(estimable))
    aliased_counts = np.where(counts > 0, (~estimable).sum(1), 0)
    null_spaces = np.zeros((*estimable.shape, aliased_counts.max()))
    if not null_spaces.size:
        return null_spaces
    matrix = build_training_matrix(training)
    first_rows = get_segment_offsets(counts)
    for dataset in np.flatnonzero(aliased_counts):
        rows = matrix[first_rows[dataset] : first_rows[dataset] + counts[dataset]]
        is_kept = estimable[dataset].copy()
        is_kept[0] |= training.design.absorbs_intercept
        norms = np.linalg.norm(rows, axis=0)
        norms[norms == 0] = 1
        slopes = np.linalg.lstsq((rows / norms)[:, is_kept], (rows / norms)[:, ~is_kept])[0]
        vectors = np.eye(len(norms))[:, ~is_kept]
        vectors[is_kept] = (
            np.where(abs(slopes) > _ROUNDING, -slopes, 0) * norms[~is_kept] / norms[is_kept, None]
        )
        null_spaces[dataset, :, : vectors.shape[1]] = vectors
    if training.design.absorbs_intercept:
        null_spaces[:, 0, -1] = 1
    return null_spaces


def compute_fixed_variances(training: TrainingRows, dataset_count: int) -> np.ndarray:
    """Return each dataset's sample variance of the fixed effects' predictor, without the offset."""
    counts = np.bincount(training.part, minlength=dataset_count)
    values = training.predictor.fixed - sum(map(training.select_values, training.design.offsets))
    deviations = values - (sum_segments(values, counts) / np.maximum(counts, 1)).repeat(counts)
    return sum_segments(deviations**2, counts) / np.maximum(counts - 1, 1)


def build_training_matrix(training: TrainingRows) -> np.ndarray:
    """Return the model matrix of the fitted rows: (rows, p)."""
    design = training.design
    columns = [
        regressor._replace(values=training.select_values(Column(Variable(regressor.name), regressor.values)))
        if regressor.values is not None
        else regressor
        for regressor in design.plain_x
    ]
    leaves = design.model.leaves
    leaf = training.select_values(design.sources[leaves.column]) if leaves else None
    return assign_to_leaves(design, _stack_columns(columns, len(training.part)), leaf)


def build_plain_matrix(design: Design, data: Datasets, datasets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns `design.plain_x` and the offset on new data, whose part i is of `datasets[i]`."""
    row_count = int(data.lengths.sum())
    design.require_matrix_memory(design.formula.fixed, 2 * row_count)
    frame = design.compute_frame(list_fixed_variables(design), data, datasets)
    columns = build_regressors(design.formula.fixed, frame, design.codings, datasets, data.lengths)
    offset = sum((frame[term].values for term in design.offset_terms), np.zeros(row_count))
    return _stack_columns(columns, row_count), np.asarray(offset)


def build_new_matrix(design: Design, data: Datasets, datasets: np.ndarray) -> np.ndarray:
    """Return the model matrix of new data, whose part i is of `datasets[i]`: (rows, p)."""
    leaves = design.model.leaves
    leaf = np.asarray(data.column(leaves.column).values) if leaves else None
    return assign_to_leaves(design, build_plain_matrix(design, data, datasets)[0], leaf)


def assign_to_leaves(design: Design, matrix: np.ndarray, leaf: np.ndarray | None) -> np.ndarray:
    """Spread the columns `plain_x` (..., columns) over those of each row's `leaf`, if there are leaves."""
    if leaf is None:
        return matrix
    result = np.zeros((*matrix.shape[:-1], len(design.x)))
    indices = design.arrange_by_leaf(np.arange(len(design.x)))[np.nan_to_num(leaf).astype(int)]
    np.put_along_axis(result, np.broadcast_to(indices, matrix.shape), matrix, axis=-1)
    result[np.broadcast_to(np.isnan(leaf), result.shape[:-1])] = np.nan  # rows that stay at an inner node
    return result


def _stack_columns(columns: list[Regressor], row_count: int) -> np.ndarray:
    matrix = np.ones((len(columns), row_count))
    for row, regressor in zip(matrix, columns, strict=True):
        if regressor.values is not None:
            row[:] = regressor.values
    return matrix.T
