"""The leaves of a tree as a table for a paper."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxtree.data.arguments import check_flag
from jaxtree.data.number_format import format_intervals, format_p_value
from jaxtree.inference.estimates import NodeEstimates, NodeIntervals
from jaxtree.inference.methods import get_case_weights
from jaxtree.inference.model_estimates import INTERCEPT, ModelEstimates
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.rules import describe_leaves
from jaxtree.tree.tables import downcast_to_integers

NOT_ESTIMABLE = "not estimable"
_MIN_SEPARATED_RATIO = 10  # of the interval's half width to the estimate, in a leaf with separated outcomes
# pandas does not escape these, and LaTeX's default font encoding prints other glyphs for them.
_LATEX_SYMBOLS = str.maketrans({"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"})
_LATEX_ROW = re.compile(r"^(?!\\caption|.*\\multicolumn).*\\\\$", re.MULTILINE)
_UNTRUNCATED = ("display.max_colwidth", None, "display.max_columns", None)


class PaperTable(pd.DataFrame):
    """A frame whose text is shown as it is: `to_latex` escapes by default, and no rule is truncated."""

    @property
    def _constructor(self) -> type["PaperTable"]:
        return PaperTable

    def to_latex(
        self, buf: Any = None, *, escape: bool = True, encoding: str | None = None, **options: Any
    ) -> str | None:
        text = super().to_latex(escape=escape, **options)
        if escape:
            text = _LATEX_ROW.sub(lambda row: row[0].translate(_LATEX_SYMBOLS), text)
        if buf is None:
            return text
        if hasattr(buf, "write"):
            buf.write(text)
        else:
            Path(buf).expanduser().write_text(text, encoding or "utf-8")
        return None

    def __repr__(self) -> str:
        with pd.option_context(*_UNTRUNCATED):
            return super().__repr__()

    def _repr_html_(self) -> str | None:
        with pd.option_context(*_UNTRUNCATED):
            return super()._repr_html_()


def build_table(
    estimates: NodeEstimates, exponentiate: bool, level: float, names: DisplayNames
) -> PaperTable:
    """Return the frame of `Tree.to_table`."""
    tree = estimates.tree
    leaves = estimates.leaves
    cells, p_values = format_leaf_estimates(estimates, exponentiate, level)
    columns: list[tuple[str, object]] = [
        ("Subgroup", describe_leaves(tree._nodes, tree._model.predictors, names)),
        (
            "Total weight" if get_case_weights(tree) else "Rows",
            downcast_to_integers(estimates.sizes[leaves].round(1)),
        ),
    ]
    cluster_counts = estimates.calibrate().cluster_counts
    for name, counts in cluster_counts.items():
        columns.append(
            ("Clusters" + f" ({names.get_name(name)})" * (len(cluster_counts) > 1), counts[leaves])
        )
    if "events" in tree._nodes.node_statistics:
        columns.append(
            ("Events", downcast_to_integers(tree._nodes.node_statistics["events"][tree._nodes.size == 1]))
        )
    has_one_test = (~np.isnan(p_values)).any(0).sum() == 1
    labels = estimates.describe_terms(names)
    for term, heading in enumerate(describe_columns(estimates, names, exponentiate)):
        unit = ", %" * bool(estimates.is_proportion[term])
        columns.append((f"{heading}{unit} ({100 * level:g}% CI)", cells[term]))
        if not np.isnan(p_values[:, term]).all():
            texts = [format_p_value(p_value, 1 - level, prefix=False) for p_value in p_values[:, term]]
            columns.append(("p" if has_one_test else f"p, {labels[term]}", texts))
    table = PaperTable(dict(enumerate(values for _, values in columns)), pd.Index(leaves + 1, name="node"))
    return table.set_axis([heading for heading, _ in columns], axis="columns")


def describe_columns(estimates: NodeEstimates, names: DisplayNames, exponentiate: bool) -> list[str]:
    """Return each term in words, with the scale of a contrast that is not a difference in means."""
    labels = estimates.describe_terms(names, exponentiate)
    if not isinstance(estimates, ModelEstimates) or not (scale_names := estimates.get_scale_names()):
        return labels
    scale = scale_names[1] if exponentiate else f"log {scale_names[1]}"
    return [
        label + f", {scale}" * (term != INTERCEPT)
        for term, label in zip(estimates.terms, labels, strict=True)
    ]


def format_leaf_estimates(
    estimates: NodeEstimates, exponentiate: bool, level: float
) -> tuple[list[list[str]], np.ndarray]:
    """Return each term's column of estimates with intervals, and the contrasts' p-values (leaves, terms)."""
    check_exponentiate(exponentiate, estimates.has_logarithms)
    intervals = estimates.compute_intervals(level)
    estimate, lower, upper, p_values = (values[estimates.leaves] for values in intervals)
    is_undefined = np.isnan(estimate) | find_unbounded(estimates, intervals)[estimates.leaves]
    p_values[is_undefined | (np.array(estimates.terms) == INTERCEPT)] = np.nan
    limits = np.where(is_undefined, np.nan, [estimate, lower, upper])
    columns = []
    for term, is_proportion in enumerate(estimates.is_proportion):
        cells = format_estimates(limits[..., term], is_proportion, exponentiate)
        if "median" in estimates.tree._nodes.node_statistics:
            cells = [cell.replace("Inf", "not reached") for cell in cells]
        columns.append(cells)
    return columns, p_values


def check_exponentiate(exponentiate: bool, has_logarithms: bool) -> None:
    if check_flag("exponentiate", exponentiate) and not has_logarithms:
        raise ValueError(
            "exponentiate=True needs estimates that are logarithms: a logit, log or cloglog link, or a "
            "response such as log(y)"
        )


def format_estimates(limits: np.ndarray, is_proportion: bool, exponentiate: bool) -> list[str]:
    """Format a column from its estimates, lower limits and upper limits: `limits` has the axes (3, rows)."""
    number_format = None
    if is_proportion:
        limits = 100 * limits
        number_format = ".1f"
    elif exponentiate:
        with np.errstate(over="ignore"):
            limits = np.exp(limits)
        number_format = _choose_ratio_format(limits[0])
    cells = format_intervals(*limits, number_format=number_format)
    return np.where(np.isnan(limits[0]), NOT_ESTIMABLE, cells).tolist()


def find_unbounded(estimates: NodeEstimates, intervals: NodeIntervals) -> np.ndarray:
    """Return the mask of the estimates that stand for infinity, because outcomes are separated."""
    if not isinstance(estimates, ModelEstimates):
        return np.zeros(intervals.estimate.shape, bool)
    is_precise = intervals.upper - intervals.estimate < _MIN_SEPARATED_RATIO * np.maximum(
        abs(intervals.estimate), 1
    )
    return estimates.tree._nodes.node_statistics["separated"][:, None] & ~is_precise


def _choose_ratio_format(ratios: np.ndarray) -> str:
    """Two decimals, or enough for two digits of the smallest ratio and of the largest distance from 1."""
    finite = ratios[np.isfinite(ratios) & (ratios > 0)]
    smallest = min(finite.min(initial=1), abs(finite - 1).max(initial=0) or 1)
    return f",.{int(np.clip(1 - np.floor(np.log10(smallest)), 2, 8))}f"
