"""What is imputed in a dataset, how, from what and in which order. It depends on that dataset alone."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxtree.data.columns import Variable
from jaxtree.formula.model_matrix import MAX_COLUMNS
from jaxtree.imputation.derived import compute_derived, get_inputs
from jaxtree.imputation.encoding import (
    MAX_LEVELS,
    DatasetError,
    EncodedColumn,
    encode_column,
    is_identifier,
    score_by_discriminant,
    sort_by_discriminant,
)
from jaxtree.imputation.kernels.matching import MAX_ROWS
from jaxtree.imputation.kernels.state import ClusterLayout
from jaxtree.imputation.request import DEFAULT_METHODS, FACTOR_METHODS, ImputationRequest
from jaxtree.imputation.support import UNBOUNDED, ValueRange, infer_support

# A multinomial model's cost grows with the square of its coefficients.
_MAX_DEFAULT_COEFFICIENTS = 300
_MAX_COEFFICIENTS = 1000
_MAX_CELLS = 1 << 28  # of one model: its rows times its coefficients

DtypeRanges = Mapping[str, ValueRange | None]  # by numeric column of a frame


class ImputationStep(NamedTuple):
    """The imputation of one column. Columns are indices into the dataset's encoded columns."""

    target: int
    method: str  # a named method, "lrd" (local residual draws) or "derived"
    is_adaptive: bool  # the model selects terms and random slopes
    is_nominal: bool
    is_per_cluster: bool
    predictors: tuple[int, ...]
    deferred_predictors: tuple[int, ...]  # those that are missing wherever the target is

    @property
    def label(self) -> str:
        return "adaptive " * self.is_adaptive + self.method + " per cluster" * self.is_per_cluster


class Plan(NamedTuple):
    """Datasets with equal plans run together."""

    names: tuple[str, ...]  # of the encoded columns
    level_counts: tuple[int, ...]
    steps: tuple[ImputationStep, ...]


class PreparedDataset(NamedTuple):
    rows: np.ndarray  # indices into the request's columns
    training_row_count: int  # the first rows; the rest are new rows, to which no model is fitted
    columns: list[EncodedColumn]
    plan: Plan
    clustering: ClusterLayout | None
    key: np.ndarray
    warnings: list[str]


def prepare_dataset(
    request: ImputationRequest, rows: np.ndarray, training_row_count: int, dtype_ranges: DtypeRanges
) -> PreparedDataset:
    if not training_row_count:
        raise DatasetError("the data has no rows")
    if len(rows) > MAX_ROWS:
        raise DatasetError(f"the data has {len(rows):,} rows; the limit is {MAX_ROWS:,}")
    columns, warnings = _encode_columns(request, rows, training_row_count, dtype_ranges)
    names = tuple(column.variable.name for column in columns)
    values = np.array([column.values for column in columns]).reshape(len(columns), len(rows))
    clustering = None
    is_per_cluster = np.zeros(len(columns), bool)
    if request.cluster:
        clustering, is_per_cluster = _build_cluster_layout(request, rows, training_row_count, values)
    order, is_nested = _order_columns(np.isnan(values[:, :training_row_count]))
    modelled = [j for j in order.tolist() if np.isnan(values[j]).any() and names[j] not in request.derived]
    steps = [_plan_step(request, columns, j, bool(is_per_cluster[j]), is_nested[j]) for j in modelled]
    for step in steps:
        columns[step.target] = _recode_for_step(request, columns, step, training_row_count)
    for name, expression in request.derived.items():
        if columns[target := names.index(name)].missing_mask.any():
            inputs = tuple(map(names.index, dict.fromkeys(expression.names())))
            steps.append(ImputationStep(target, "derived", False, False, False, inputs, ()))
    plan = Plan(names, tuple(column.level_count for column in columns), tuple(steps))
    key = _derive_key(request.seed, values[:, :training_row_count])
    return PreparedDataset(rows, training_row_count, columns, plan, clustering, key, warnings)


def _encode_columns(
    request: ImputationRequest, rows: np.ndarray, training_row_count: int, dtype_ranges: DtypeRanges
) -> tuple[list[EncodedColumn], list[str]]:
    """The columns that are imputed or can predict, and warnings about the others."""
    columns = []
    warnings = []
    required = frozenset().union(
        *set(request.predictors.values()), *(e.names() for e in request.derived.values())
    )
    all_values = {name: np.asarray(column.values[rows]) for name, column in request.columns.items()}
    missing_masks = {name: np.isnan(values) for name, values in all_values.items()}
    for name, expression in request.derived.items():
        computed = compute_derived(expression, request.columns, all_values.__getitem__)
        all_values[name] = np.where(missing_masks[name], computed, all_values[name])
    for name, (variable, _) in request.columns.items():
        values = all_values[name]
        missing_mask = missing_masks[name]
        method = request.get_method(variable)
        if method == "none" and missing_mask.any():
            if name in required:
                raise DatasetError(
                    f"column {name!r} has missing values and is not imputed, so it cannot be a predictor"
                )
            continue
        observed = values[:training_row_count][~missing_mask[:training_row_count]]
        is_default_number = method in DEFAULT_METHODS and variable.kind == "numeric" and missing_mask.any()
        is_clustered_binary = is_default_number and request.cluster and len(np.unique(observed)) == 2
        column = encode_column(
            variable,
            values,
            training_row_count,
            "logreg" if is_clustered_binary else request.methods.get(name),
        )
        if is_default_number and method == "auto" and (dtype_range := dtype_ranges.get(name, UNBOUNDED)):
            column = column._replace(support=infer_support(observed.astype(float), dtype_range))
        if column.is_predictor:
            columns.append(column._replace(missing_mask=missing_mask))
            if not column.level_count or not len(unseen := values[np.isnan(column.values) & ~missing_mask]):
                continue
            warnings.append(_describe_unseen_level(variable, unseen[0]))
            continue
        problem = (
            f"column {name!r} has too many levels (over {MAX_LEVELS}, or under two rows for each) "
            "to be a predictor"
        )
        if name in required:
            raise DatasetError(f"{problem}; merge levels, or give it as cluster=")
        has_distinct_values = is_identifier(observed)
        if missing_mask.any() and has_distinct_values and name not in request.methods and method != "sample":
            warnings.append(
                f"column {name!r} looks like an identifier or free text, so it keeps its missing values; "
                "give it the method 'pmm' or 'sample', or name it in exclude="
            )
        elif missing_mask.any():  # a level that only new rows have needs no imputation, as nothing reads it
            columns.append(
                column._replace(values=np.where(missing_mask, np.nan, np.nan_to_num(column.values)))
            )
        if not has_distinct_values:
            warnings.append(
                f"{problem}{', though it is imputed' * bool(missing_mask.any())}; merge levels, give it as "
                "cluster=, or name it in exclude="
            )
    return columns, warnings


def _describe_unseen_level(variable: Variable, value: float) -> str:
    example = variable.levels[int(value)] if variable.categorical else float(value)
    return (
        f"column {variable.name!r} has levels not seen in training, such as {example!r}; they are kept, but "
        "predict as missing values"
    )


def _order_columns(missing_masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of the columns, and whether column k is missing wherever the earlier column j is, at [j, k].

    Such a k says nothing about j's missing values, but if the two are closely related, as an item and its sum
    score are, they hold each other at their random start. So the first iterations impute j without k, then k.
    """
    counts = missing_masks.sum(1)
    index = np.arange(len(counts))
    incomplete = np.flatnonzero(counts)
    patterns = missing_masks[incomplete].astype(float)
    is_nested = np.zeros((len(counts), len(counts)), bool)
    is_nested[np.ix_(incomplete, incomplete)] = patterns @ patterns.T == counts[incomplete, None]
    is_nested &= ~is_nested.T | (index[:, None] < index)
    return np.lexsort((is_nested.sum(0), is_nested.any(0) | is_nested.any(1), counts == 0)), is_nested


def _plan_step(
    request: ImputationRequest,
    columns: list[EncodedColumn],
    target: int,
    is_per_cluster: bool,
    is_nested: np.ndarray,
) -> ImputationStep:
    column = columns[target]
    name = column.variable.name
    allowed = request.predictors.get(name)
    # A derived column would feed the target's previous imputation back into it.
    dependents = {derived for derived in request.derived if name in get_inputs(request.derived, derived)}
    predictors = tuple(
        j
        for j, other in enumerate(columns)
        if j != target
        and other.is_predictor
        and other.variable.name not in dependents
        and (allowed is None or other.variable.name in allowed)
    )
    width = sum(columns[j].width for j in predictors)
    coefficient_count = (column.level_count - 1) * (width + 1)
    requested = request.get_method(column.variable)
    method = _choose_method(requested, column, coefficient_count)
    if method == "sample":
        return ImputationStep(target, method, False, False, is_per_cluster, (), ())
    if width > MAX_COLUMNS:
        raise DatasetError(
            f"the model for column {name!r} has {width:,} predictors, counting a factor's levels; the limit "
            f"is {MAX_COLUMNS:,}, so choose some with predictors="
        )
    if method == "polyreg" and coefficient_count > _MAX_COEFFICIENTS:
        raise DatasetError(
            f"the multinomial model for column {name!r} has {coefficient_count:,} coefficients; the limit is "
            f"{_MAX_COEFFICIENTS:,}, so use 'pmm' or choose predictors="
        )
    if (
        cell_count := len(column.values) * (coefficient_count if method == "polyreg" else width)
    ) > _MAX_CELLS:
        raise DatasetError(
            f"the model for column {name!r} has {cell_count:,} rows times coefficients; the limit is "
            f"{_MAX_CELLS:,}, so use 'pmm' or choose predictors="
        )
    deferred = tuple(j for j in predictors if is_nested[j])
    is_adaptive = requested == "auto"
    return ImputationStep(
        target, method, is_adaptive, column.is_nominal, is_per_cluster, predictors, deferred
    )


def _choose_method(requested: str, column: EncodedColumn, coefficient_count: int) -> str:
    if column.level_count == 1:
        return "sample"
    if requested not in (*DEFAULT_METHODS, "none") and (
        column.level_count or requested not in FACTOR_METHODS
    ):
        return requested
    if not column.level_count:
        return "lrd" if column.support else "pmm"
    if column.level_count == 2:
        return "logreg"
    if not column.is_nominal:
        return "polr"
    is_affordable = coefficient_count <= min(_MAX_DEFAULT_COEFFICIENTS, _MAX_CELLS / len(column.values))
    return "polyreg" if is_affordable else "pmm"


def _recode_for_step(
    request: ImputationRequest, columns: list[EncodedColumn], step: ImputationStep, training_row_count: int
) -> EncodedColumn:
    column = columns[step.target]
    predictors = [columns[j] for j in step.predictors if columns[j].width]
    has_dichotomies = step.method == "pmm" or (request.cluster and not step.is_per_cluster)
    if predictors and has_dichotomies and column.is_nominal and column.level_count > 2:
        return sort_by_discriminant(column, predictors, training_row_count)
    if predictors and not column.is_predictor:
        return score_by_discriminant(column, predictors, training_row_count)
    return column


def _build_cluster_layout(
    request: ImputationRequest, rows: np.ndarray, training_row_count: int, values: np.ndarray
) -> tuple[ClusterLayout, np.ndarray]:
    """The clusters, and which columns have one value for each."""
    assert request.cluster
    codes = np.asarray(request.cluster.values[rows])
    if np.isnan(codes).any():
        raise DatasetError(
            f"the cluster column {request.cluster.variable.name!r} has missing values; drop those rows"
        )
    _, first_rows, cluster_ids = np.unique(codes, return_index=True, return_inverse=True)
    cluster_ids = first_rows.argsort().argsort()[cluster_ids]  # in order of appearance
    first_rows = np.sort(first_rows)
    row = np.arange(len(rows))
    source_rows = np.tile(row, (len(values), 1))
    is_per_cluster = np.zeros(len(values), bool)
    for j, column in enumerate(values):
        observed = np.flatnonzero(~np.isnan(column))
        observed_clusters, first_indices = np.unique(cluster_ids[observed], return_index=True)
        representatives = first_rows.copy()
        representatives[observed_clusters] = observed[first_indices]
        others = observed[
            (observed < training_row_count) & (observed != representatives[cluster_ids[observed]])
        ]
        if len(others) and (column[others] == column[representatives[cluster_ids[others]]]).all():
            source_rows[j] = representatives[cluster_ids]
            is_per_cluster[j] = True
    is_averaged = (row < training_row_count) | (first_rows[cluster_ids] >= training_row_count)
    return ClusterLayout(cluster_ids, is_averaged, source_rows), is_per_cluster


def _derive_key(seed: int, values: np.ndarray) -> np.ndarray:
    """A random stream from the seed and the data, so that datasets differ in their draws without an index.

    It reads only what units and labels do not change: where values are missing, where they rise and, since
    the sorted first column always does, its first standardised values, in steps that no round number hits.
    """
    content = np.packbits(np.isnan(values)).tobytes() + np.packbits(values[:, 1:] > values[:, :-1]).tobytes()
    content += np.floor(np.nan_to_num(values[:1, :16]) * np.pi**2 + 1 / np.pi).astype("<i8").tobytes()
    return np.frombuffer(
        hashlib.blake2b(content, digest_size=8, key=seed.to_bytes(17, "little")).digest(), "<u8"
    )
