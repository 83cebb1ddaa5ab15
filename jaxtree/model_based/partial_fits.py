"""The training rows of a model-based tree's nodes, and how each node's fit depends on one regressor."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxtree.data.batch import Batch
from jaxtree.data.columns import Column, Variable
from jaxtree.mixed.groups import to_integer_codes
from jaxtree.mixed.prediction import build_predictor
from jaxtree.model_based.losses import CASES, PRECISION, Y
from jaxtree.model_based.results import ModelTree
from jaxtree.model_based.row_columns import compute_row_columns
from jaxtree.tree.node_rows import find_node_rows


class Axis(NamedTuple):
    """A column that the regressors are made of."""

    variable: Variable
    values: np.ndarray
    levels: np.ndarray | None  # the values that occur, if it is a factor or has only two


class PartialFits:
    """Arrays hold the rows of the first of the `nodes`, then those of the second, and so on.

    `coefficients` has a row for each node of the tree, and a column for each fixed effect.
    """

    def __init__(self, tree: ModelTree, nodes: np.ndarray, coefficients: np.ndarray) -> None:
        self._model = tree._model
        self._nodes = nodes
        self._coefficients = coefficients
        self._design = design = tree._model.design
        dataset = tree._model.dataset or 0
        regression = design.regression
        dataset_rows = regression.get_row_slice(slice(dataset, dataset + 1))
        training_data = design.training_data.select_dataset(dataset)
        columns = compute_row_columns(design, slice(dataset, dataset + 1))
        y, cases, precision = np.broadcast_arrays(columns[Y], columns[CASES], columns[PRECISION])
        rows = np.flatnonzero(design.valid_row_mask[dataset_rows] & (cases > 0) & (precision > 0))
        rows, self.count, self.leaf = find_node_rows(training_data, tree._nodes, nodes, rows)
        self._rows = dataset_rows.start + rows  # among those of all datasets
        self.node = np.arange(len(nodes)).repeat(self.count)
        self.y = y[rows].astype(float)
        self.weights = cases[rows] * precision[rows]

        expressions = [*(e for term in regression.formula.fixed for e in term), *regression.offset_terms]
        factors = {name for e in expressions if e in regression.codings for name in e.names()}
        self.axes: dict[str, Axis] = {}
        for name in dict.fromkeys(name for e in expressions for name in e.names()):
            column = regression.sources[name]
            values = np.asarray(column.values)[self._rows].astype(float)
            is_discrete = name in factors or np.isin(values, [values.min(), values.max()]).all()
            self.axes[name] = Axis(column.variable, values, np.unique(values) if is_discrete else None)

    @cached_property
    def subjects(self) -> np.ndarray:
        """Each row's cluster: of the grouping with the most, or that of `cluster=`."""
        groupings = self._design.regression.groupings
        cluster = self._design.cluster
        codes = to_integer_codes(groupings[0].clusters.codes) if groupings else cluster
        return np.asarray(codes)[self._rows]

    @cached_property
    def fitted(self) -> np.ndarray:
        return self.compute_mean(self.node, {name: axis.values for name, axis in self.axes.items()})

    @cached_property
    def _typical_values(self) -> dict[str, np.ndarray]:
        """Each column's mean, or its most frequent level, in each node."""
        typical = {}
        nodes = len(self._nodes)
        for name, (_, values, levels) in self.axes.items():
            if levels is None:
                typical[name] = np.bincount(self.node, self.weights * values) / np.bincount(
                    self.node, self.weights
                )
            else:
                cell = self.node * len(levels) + levels.searchsorted(values)
                typical[name] = levels[
                    np.bincount(cell, self.weights, nodes * len(levels)).reshape(nodes, -1).argmax(1)
                ]
        return typical

    def compute_mean(self, node: np.ndarray, fixed_values: dict[str, np.ndarray]) -> np.ndarray:
        """The fitted mean without random effects, with typical values beyond `fixed_values`."""
        columns = [
            Column(
                axis.variable,
                fixed_values[name] if name in fixed_values else self._typical_values[name][node],
            )
            for name, axis in self.axes.items()
        ]
        data = Batch._from_encoded(columns, np.array([len(node)]))
        parts = self._model.get_part_datasets(data)
        eta = build_predictor(
            self._design.regression, self._coefficients, data, parts, False, self._nodes[node]
        ).fixed
        return self._model.convert_to_scale(eta, "response").to_numpy()

    def compute_partial_residuals(self, names: list[str]) -> np.ndarray:
        """The responses as they would be if the other columns were typical: partial residuals."""
        if len(names) == len(self.axes):
            return self.y
        family = self._design.likelihood.family
        partial = self.compute_mean(self.node, {name: self.axes[name].values for name in names})
        if family and family.name in ("poisson", "negative_binomial", "gamma"):
            return self.y * partial / np.maximum(self.fitted, np.finfo(float).tiny)
        return self.y + partial - self.fitted
