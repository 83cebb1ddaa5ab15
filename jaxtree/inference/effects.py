"""The effect of a treatment for each row, from the model of its subgroup."""

import itertools
from collections.abc import Mapping, Sequence, Set

import numpy as np
import pandas as pd
import scipy

from jaxtree.data.batch import Batch, Datasets, OneFrame
from jaxtree.data.columns import Column
from jaxtree.formula.model_matrix import build_regressors
from jaxtree.inference.model_estimates import ModelEstimates
from jaxtree.mixed.design import Design
from jaxtree.mixed_trees.results import MixedTree
from jaxtree.ops.segments import concatenate_ranges, get_segment_ids
from jaxtree.runtime.jax_config import compute_scope


class _WithTreatment:
    """`data` in which every row has one `value` of the treatment."""

    def __init__(self, data: Datasets, treatment: str, value: object) -> None:
        self.lengths = data.lengths
        self.columns = [*data.columns, treatment]
        self._data = data
        self._treatment = treatment
        variable, values = OneFrame(pd.DataFrame({treatment: [value]})).column(treatment)
        self._column = Column(variable, np.asarray(values).repeat(data.lengths.sum()))

    def column(self, name: str, *, training: bool = False) -> Column:
        return self._column if name == self._treatment else self._data.column(name)


def predict_effects(
    estimates: ModelEstimates, data: Datasets, treatment: str, level: float, values: Sequence[object] | None
) -> pd.DataFrame:
    """Return the frame of `Tree.predict_effect`."""
    tree = estimates.tree
    regression = tree._model.design.regression
    control_value, treated_value = _select_values(regression, tree._model.dataset or 0, treatment, values)
    parts = tree._model.get_part_datasets(data)
    contrasts = _build_columns(regression, data, parts, treatment, treated_value)
    for j, column in _build_columns(regression, data, parts, treatment, control_value).items():
        contrasts[j] = contrasts[j] - column
    contrasts = {index: column for index, column in contrasts.items() if column.any() or not len(column)}
    if not contrasts:
        raise ValueError(f"values={values!r} are the same to the model; give two different values")
    weights = np.column_stack(list(contrasts.values()))
    if len(weights) and np.isnan(weights).all():
        raise ValueError(
            f"the model is undefined where {treatment!r} is {control_value!r} or {treated_value!r}; "
            "give two other values in values="
        )

    estimates.compute_intervals(level)  # checks `level`, and calibrates
    index = data.frame.index if isinstance(data, OneFrame) else None
    nodes = tree._route(data)
    columns = {name: np.full(len(nodes), np.nan) for name in ("estimate", "lower", "upper")}
    for node, rows in pd.Series(nodes).groupby(nodes).indices.items():
        coefficients, covariance, multiplier = _get_node_fit(estimates, node - 1, list(contrasts), level)
        estimate = weights[rows] @ coefficients
        margin = multiplier * np.sqrt(np.einsum("ri,ij,rj->r", weights[rows], covariance, weights[rows]))
        columns["estimate"][rows] = estimate
        columns["lower"][rows] = estimate - margin
        columns["upper"][rows] = estimate + margin
    if isinstance(data, Batch):
        row_numbers = concatenate_ranges(np.zeros_like(data.lengths), data.lengths)
        index = pd.MultiIndex.from_arrays(
            [get_segment_ids(data.lengths), row_numbers], names=["dataset", "row"]
        )
    return pd.DataFrame({"node": nodes, **columns}, index)


def _select_values(
    regression: Design, dataset: int, treatment: str, values: Sequence[object] | None
) -> Sequence[object]:
    expressions = dict.fromkeys(itertools.chain(*regression.formula.fixed))
    known = list(dict.fromkeys(name for expression in expressions for name in expression.names()))
    if not isinstance(treatment, str) or treatment not in known:
        raise ValueError(
            f"treatment={treatment!r} is not a regressor of the model, which has {known or 'none'}"
        )
    factors = [e for e in expressions if e in regression.codings and list(e.names()) == [treatment]]
    levels = None
    if factors:
        coding = regression.codings[factors[0]]
        levels = [coding.variable.levels[code] for code in coding.get_used_codes(dataset)]
    if values is None:
        if levels is not None and len(levels) != 2:
            raise ValueError(
                f"treatment={treatment!r} has the levels {levels}; choose the control and the treatment, as "
                f"in values={tuple(levels[:2])}"
            )
        return levels or (0, 1)
    if isinstance(values, str | Set | Mapping) or not np.iterable(values) or len(values) != 2:
        raise ValueError(
            f"values={values!r} must be an ordered pair: the control's value and the treatment's"
        )
    if levels is not None and any(value not in levels for value in values):
        raise ValueError(f"values={values!r} must be among the levels of {treatment!r}, which are {levels}")
    return values


def _build_columns(
    regression: Design, data: Datasets, parts: np.ndarray, treatment: str, value: object
) -> dict[int, np.ndarray]:
    """Return, by index, the model matrix's columns that depend on `treatment`, where it equals `value`."""
    terms = regression.formula.fixed
    treated_terms = [term for term in terms if any(treatment in part.names() for part in term)]
    needed = dict.fromkeys(itertools.chain(*treated_terms))
    with compute_scope():
        frame = regression.compute_frame(needed, _WithTreatment(data, treatment, value), parts)
    # The other terms decide the contrasts of these, but their values are not read.
    unread = np.full(data.lengths.sum(), np.nan)
    for part in itertools.chain(*terms):
        frame.setdefault(part, Column(regression.frame[part].variable, unread))
    columns = build_regressors(terms, frame, regression.codings, parts, data.lengths)
    return {i: np.asarray(x.values, float) for i, x in enumerate(columns) if x.term in treated_terms}


def _get_node_fit(
    estimates: ModelEstimates, node: int, indices: list[int], level: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the coefficients `indices` of a node, their conditional covariance, and the multiplier."""
    tree = estimates.tree
    design = tree._model.design
    calibration = estimates.calibrate()
    is_local = np.isin(indices, design.local)
    local = [design.local.index(index) for index in indices if index in design.local]
    coefficients = np.empty(len(indices))
    coefficients[is_local] = estimates.get_estimates()[node, local]
    df = calibration.df[node, local].min(initial=np.inf)
    covariance = np.diag(estimates.get_standard_errors()[node, local] ** 2)
    is_leaf_coefficient = len(indices) == len(local) == 1 and node in estimates.leaves
    if isinstance(tree, MixedTree) and not is_leaf_coefficient:
        shared = [design.regression.x[index].name for index in indices if index not in design.local]
        coefficients[~is_local] = tree.mixed.coef_table()["estimate"].reindex(shared)
        covariance, df = _compute_mixed_covariance(tree, node, indices)
    elif len(local) > 1:
        covariance = _get_covariance(estimates, node)[np.ix_(local, local)]
    scale = calibration.scale[node, local].max(initial=1)
    return coefficients, covariance, scale * scipy.special.stdtrit(df, (1 + level) / 2)


def _compute_mixed_covariance(tree: MixedTree, node: int, indices: list[int]) -> tuple[np.ndarray, float]:
    """Return the covariance of a node's coefficients `indices`, and the minimum of their degrees of freedom.

    The mixed model has no coefficients for an inner node, which gets those of its leaves' weighted mean.
    """
    design = tree._model.design
    sizes = tree._nodes.size
    leaves = node + np.flatnonzero(sizes[node : node + sizes[node]] == 1)
    weights = tree._nodes.node_statistics["n"][leaves]
    names = [
        f"node {leaf + 1}:" * (index in design.local) + design.regression.x[index].name
        for leaf in leaves
        for index in indices
    ]
    averaging = np.kron(weights / weights.sum(), np.eye(len(indices)))
    covariance = tree.mixed.vcov().reindex(index=names, columns=names).to_numpy()
    table = tree.mixed.coef_table().reindex(names)
    return averaging @ covariance @ averaging.T, table["df"].min() if "df" in table else np.inf


def _get_covariance(estimates: ModelEstimates, node: int) -> np.ndarray:
    node_statistics = estimates.tree._nodes.node_statistics
    if "covariance" not in node_statistics:
        raise ValueError(
            "this effect combines several coefficients, whose covariance a file of jaxtree 0.4.0 does not "
            "hold; fit the tree again"
        )
    return node_statistics["covariance"][node]
