"""What the node statistics of a model-based tree mean to a user."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
import scipy

from jaxtree.data.arguments import check_choice
from jaxtree.data.batch import Datasets
from jaxtree.mixed.family_results import get_family_value_names, label_ordinal, predict_ordinal
from jaxtree.mixed.prediction import build_predictor, convert_to_scale
from jaxtree.mixed.summary import align_rows, format_numbers
from jaxtree.model_based.cut_statistics import compute_cut_statistics
from jaxtree.model_based.design import TreeDesign
from jaxtree.model_based.family_values import append_index_level, estimate_family_values
from jaxtree.runtime.execution import select_execution
from jaxtree.tree.model import get_shown_variable
from jaxtree.tree.nodes import Nodes, StatisticsTable
from jaxtree.tree.text import format_size
from jaxtree.tree.tree import Tree

FLAGS = {
    "separated": "the regressors separate the outcomes, so some coefficients stand for infinity",
    "aliased": "the other regressors determine some, whose coefficients are given as 0",
    "boundary": "some means are at the edge of their range, so there are no standard errors",
    "exact": "the model fits exactly, so the likelihood has no maximum",
    "unconverged": "the fit did not converge",
    "truncated": "the lowest level of the response is absent, so the intercept refers to a higher threshold",
}


def get_node_flags(node_statistics: StatisticsTable) -> dict[str, np.ndarray]:
    aliased = node_statistics["aliased"].any(1)
    first_values = node_statistics.get("family_values", aliased[:, None])[:, 0]
    flags = node_statistics | {"aliased": aliased, "truncated": first_values == -np.inf}
    return {name: flags[name] for name in FLAGS}


class NodeModels:
    """Serves all trees of a batch, or through `select_dataset` the tree of one dataset."""

    drop_reason = "a missing value"

    def __init__(self, design: TreeDesign, tree_type: type[Tree]) -> None:
        self.design = design
        self.tree_type = tree_type
        self.predictors = design.variables
        self.dataset: int | None = None

    def select_dataset(self, dataset: int) -> Self:
        model = copy.copy(self)
        model.dataset = dataset
        return model

    def create_tree(self, nodes: Nodes, dataset: int, dropped: int) -> Tree:
        return self.tree_type(nodes, self.select_dataset(dataset), dropped)

    @property
    def heading(self) -> str:
        likelihood = self.design.likelihood
        family = likelihood.family
        mixed = "mixed " * bool(self.design.regression.groupings)
        if not family:
            kind = "Model-based tree"
        elif likelihood.least_squares:
            kind = f"Linear {mixed}model tree"
        else:
            kind = f"Generalized linear {mixed}model tree (family: {family.name}, link: {family.link})"
        m = self.design.imputation_count
        pooling = f"\nTests and estimates are pooled over {m:,} imputations" * (m > 1)
        modelled_level = self.design.regression.describe_modelled_level()
        return f"{kind}\n\nModel formula:\n{self.design.formula.text}{modelled_level}{pooling}"

    def compute_p_values(self, nodes: Nodes) -> np.ndarray:
        log_p = nodes.node_statistics["log_p"][np.arange(len(nodes.size)), get_shown_variable(nodes)]
        return np.where(nodes.node_statistics["n"] > 0, np.exp(log_p), np.nan)

    def build_test_table(self, node_statistics: StatisticsTable, node: int) -> pd.DataFrame:
        columns = {
            "statistic": node_statistics["statistic"][node],
            "df": node_statistics["df"][node],
            "p_value": np.exp(node_statistics["log_p"][node]),
        }
        return pd.DataFrame(columns, pd.Index(self.design.formula.variables, name="variable"))

    def compute_split_statistics(self, nodes: Nodes, node: int, variables: Sequence[int]) -> pd.DataFrame:
        return compute_cut_statistics(self.design, self.dataset or 0, nodes, node, variables)

    def predict(
        self, node_statistics: StatisticsTable, leaves: np.ndarray, data: Datasets, type: str
    ) -> pd.Series | pd.DataFrame:
        coefficients = node_statistics["coefficients"][:, : len(self.design.local)]
        eta = build_predictor(
            self.design.regression, coefficients, data, self.get_part_datasets(data), False, leaves
        ).fixed
        eta = np.where(node_statistics["n"][leaves] > 0, eta, np.nan)
        return self.convert_predictor(node_statistics, leaves, eta, type)

    def convert_predictor(
        self, node_statistics: StatisticsTable, leaves: np.ndarray, eta: np.ndarray, type: str
    ) -> pd.Series | pd.DataFrame:
        """Convert the linear predictor of rows that fall in `leaves` to the scale `type`."""
        regression = self.design.regression
        if not regression.is_ordinal:
            return self.convert_to_scale(eta, type)
        values = predict_ordinal(eta, node_statistics["family_values"][leaves], type)
        return label_ordinal(regression, values, pd.RangeIndex(len(eta)), type)

    def get_part_datasets(self, data: Datasets) -> np.ndarray:
        """The dataset whose model predicts each part of `data`."""
        return (
            np.arange(len(data.lengths)) if self.dataset is None else np.full(len(data.lengths), self.dataset)
        )

    def convert_to_scale(self, eta: np.ndarray, type: str) -> pd.Series | pd.DataFrame:
        likelihood = self.design.likelihood
        variable = self.design.regression.responses[0].variable
        binomial = likelihood.family and likelihood.family.name == "binomial"
        type = check_choice("type", type, ("response", "link", "node", *["prob"] * bool(binomial)))
        if likelihood.inverse_link and type == "response":
            with select_execution([]).scope():
                values = np.asarray(likelihood.inverse_link(eta))
        else:
            values = convert_to_scale(eta, None if likelihood.linear else likelihood.family, type)
        if type == "prob":
            levels = list(variable.levels) if len(variable.levels) == 2 else [0, 1]
            return pd.DataFrame(np.column_stack([1 - values, values]), columns=levels)
        return pd.Series(values, name=variable.name)

    def build_coefficient_table(self, node_statistics: StatisticsTable, index: pd.Index) -> pd.DataFrame:
        """A row for each coefficient that is not aliased, in the nodes of `index`."""
        estimate = node_statistics["coefficients"]
        se = node_statistics["se"]
        statistic = estimate / np.where(se > 0, se, np.nan)
        df = np.broadcast_to(node_statistics["t_df"].T, se.shape[::-1]).T
        columns: dict[str, np.ndarray] = {"estimate": estimate, "se": se}
        columns |= {"df": df, "t": statistic} if self.reports_t else {"z": statistic}
        columns["p_value"] = 2 * scipy.special.stdtr(df, -abs(statistic))
        rows = append_index_level(index, "term", list(self.design.names))
        table = pd.DataFrame({name: values.ravel() for name, values in columns.items()}, rows)
        return table[~node_statistics["aliased"].ravel()]

    @property
    def reports_t(self) -> bool:
        design = self.design
        return design.likelihood.dispersed or (design.cluster is not None and not design.options.like_r)

    def format_size(self, weight: float) -> str:
        return format_size(weight, is_mean_count=not self.design.options.weights)

    def format_leaf_labels(self, node_statistics: StatisticsTable) -> list[str]:
        flags = get_node_flags(node_statistics)
        names = list(self.design.names)
        values = np.where(node_statistics["aliased"], np.nan, node_statistics["coefficients"])
        if self.design.likelihood.has_shape and not self.design.regression.groupings:
            names += get_family_value_names(self.design.regression)
            values = np.hstack([values, estimate_family_values(self.design, node_statistics)[0]])
        labels = []
        for node, size in enumerate(node_statistics["n"]):
            cells = ["NA" if np.isnan(value) else format_numbers([value], 5)[0] for value in values[node]]
            marks = "".join(f" [{name}]" for name, is_flagged in flags.items() if is_flagged[node])
            labels.append("\n".join([self.format_size(size) + marks, *align_rows([names, cells], 0)]))
        return labels

    def explain_no_split(self, nodes: Nodes) -> str:
        root = {name: array[0] for name, array in nodes.node_statistics.items()}
        options = self.design.options
        p_value = self.compute_p_values(nodes)[0]
        is_small = root["n"] < 2 * root["minsize"]
        reasons = {
            "the model fits the response exactly": root["perfect"],
            "maxdepth is 0": options.maxdepth == 0,
            f"n = {root['n']:g} is below twice minsize = {root['minsize']:g}": is_small,
            FLAGS["unconverged"]: root["unconverged"],
            "no partitioning variable can be tested": np.isnan(p_value),
            f"the smallest p-value, {p_value:.3g}, is not below alpha = {options.alpha:g}": p_value
            >= options.alpha,
            "the best variable has no cut that leaves minsize on each side, or the tree was pruned": True,
        }
        return next(reason for reason, applies in reasons.items() if applies)
