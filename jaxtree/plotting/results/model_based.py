"""The plots of a model-based tree."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from jaxtree.data.frames import AnyFrame
from jaxtree.inference.model_estimates import INTERCEPT, ModelEstimates
from jaxtree.inference.table import NOT_ESTIMABLE, find_unbounded
from jaxtree.model_based.results import ModelTree
from jaxtree.plotting.dispatch import PlotKinds
from jaxtree.plotting.estimates import Intervals, create_forest_panel, create_interval_panels
from jaxtree.plotting.grid import draw_grid
from jaxtree.plotting.options import get_names
from jaxtree.plotting.results.node_models import create_partial_fits, get_term_columns, is_binomial, show_fits
from jaxtree.plotting.results.observed import draw_new_regression_agreement, draw_regression_agreement
from jaxtree.plotting.results.splits import draw_split_statistics
from jaxtree.plotting.results.tree import (
    NodeContents,
    NodeViews,
    describe_intervals,
    draw_default_tree,
    format_estimate_line,
    get_node_views,
)
from jaxtree.tree.branches import count_retained_rows

_MAX_LISTED_TERMS = 3
_MAX_DEFAULT_PANELS = 6  # in one node


def get_plot_kinds(tree: ModelTree) -> PlotKinds:
    return {**PLOT_KINDS, "observed": _draw_observed} if _has_mean(tree) else PLOT_KINDS


@get_node_views.register
def _get_model_views(tree: ModelTree) -> NodeViews:
    design = tree._model.design
    regressors = {name for term in get_term_columns(tree) for name in term}
    choices = {"effects": partial(_show_effects, tree), "summary": partial(_show_summary, tree)}
    if not _has_mean(tree):
        return NodeViews(choices, "effects", weighted=True)
    fits = {"fit": partial(_show_fit, tree, None), "scatter": partial(_show_fit, tree, False)}
    if (design.regression.groupings or design.options.cluster) and regressors and not is_binomial(tree):
        fits["growth"] = partial(_show_fit, tree, True)
    # Without its inverse link, the line of a user's loss may not be on the scale of the response.
    has_line = design.likelihood.family or design.likelihood.inverse_link
    if len(design.names) > _MAX_DEFAULT_PANELS:
        choices = dict(reversed(choices.items()))
    prefers_fits = has_line and len(regressors) <= _MAX_DEFAULT_PANELS
    return NodeViews(
        {**fits, **choices} if prefers_fits else {**choices, **fits}, next(iter(choices)), weighted=True
    )


def _has_mean(tree: ModelTree) -> bool:
    """A user's loss may have two responses, and an ordinal response is not a number."""
    design = tree._model.design
    if design.regression.is_ordinal:
        return False
    return bool(design.likelihood.family) or len(design.regression.responses) == 1


def _compute_intervals(tree: ModelTree, nodes: np.ndarray, implicit: bool = True) -> Intervals:
    """Return arrays with the axes (nodes, terms), which are NaN for an estimate that stands for infinity."""
    estimates = ModelEstimates(tree)
    intervals = estimates.compute_available_intervals(implicit=implicit)
    return Intervals(*np.where(find_unbounded(estimates, intervals), np.nan, intervals[:3])).take(nodes)


def _describe_terms(tree: ModelTree) -> list[str]:
    return ModelEstimates(tree).describe_terms(get_names())


def _get_slopes(tree: ModelTree) -> list[int]:
    """Return the coefficients other than the intercept, unless it is the only one."""
    return [index for index, name in enumerate(tree._model.design.names) if name != INTERCEPT] or [0]


def _write_note(tree: ModelTree) -> str:
    family = tree._model.design.likelihood.family
    scale = f"Coefficients are on the {family.link} scale. " if family and family.link != "identity" else ""
    return (scale + describe_intervals(tree)).strip()


def _show_summary(tree: ModelTree, nodes: np.ndarray, terms: list[int] | None = None) -> NodeContents:
    labels = _describe_terms(tree)
    lines = []
    for term in range(len(labels)) if terms is None else terms:
        values = _compute_intervals(tree, nodes).take(np.s_[:, term]).format_labels()
        lines.append(
            [
                format_estimate_line(labels[term], NOT_ESTIMABLE if value == "NA" else value)
                for value in values
            ]
        )
    flags = tree.flags
    flag_line = [f"[{flags[node + 1]}]" if node + 1 in flags else "" for node in nodes.tolist()]
    return NodeContents([*lines, flag_line], note=_write_note(tree) if lines else "")


def _show_slopes(tree: ModelTree, nodes: np.ndarray) -> NodeContents:
    slopes = _get_slopes(tree)
    return _show_summary(tree, nodes, slopes if len(slopes) <= _MAX_LISTED_TERMS else [])


def _show_effects(tree: ModelTree, nodes: np.ndarray) -> NodeContents:
    intervals = _compute_intervals(tree, nodes)
    labels = _describe_terms(tree)
    panels = [
        create_interval_panels(
            [intervals.take((i, [term])) for i in range(len(nodes))],
            labels[term],
            zero=tree._model.design.names[term] != INTERCEPT,
        )
        for term in _get_slopes(tree)
    ]
    return NodeContents(_show_slopes(tree, nodes).lines, panels, note=_write_note(tree))


def _show_fit(tree: ModelTree, growth: bool | None, nodes: np.ndarray) -> NodeContents:
    fits = show_fits(tree, growth, nodes)
    slopes = _show_slopes(tree, nodes)
    return fits._replace(lines=[*fits.lines, *slopes.lines], note=f"{fits.note} {slopes.note}".strip())


def _draw_coefficients(tree: ModelTree) -> Figure:
    leaves = np.flatnonzero(tree._nodes.size == 1)
    labels = [f"Node {leaf + 1}" for leaf in leaves]
    intervals = _compute_intervals(tree, leaves, implicit=False)
    axis = "Estimate" + (" with 95% interval" if tree._calibration is not None else "")
    panels = [
        create_forest_panel(
            labels, intervals.take(np.s_[:, term]), axis, title, reference=None if name == INTERCEPT else 0
        )
        for term, (name, title) in enumerate(
            zip(tree._model.design.names, _describe_terms(tree), strict=True)
        )
    ]
    return draw_grid(panels, 2, note=_write_note(tree), advice="Prune the tree")


def _draw_observed(tree: ModelTree, *, data: AnyFrame | None = None) -> Figure:
    regression = tree._model.design.regression
    if data is not None:
        return draw_new_regression_agreement(regression, tree.predict(data), data)
    nodes = np.flatnonzero((tree._nodes.size == 1) | (count_retained_rows(tree._nodes) > 0))
    fits = create_partial_fits(tree, nodes)
    is_last_node = fits.leaf == nodes[fits.node]
    y, fitted, weights = (values[is_last_node] for values in (fits.y, fits.fitted, fits.weights))
    return draw_regression_agreement(regression, y, fitted, weights, "Training rows.")


PLOT_KINDS: PlotKinds = {
    "tree": draw_default_tree,
    "splits": draw_split_statistics,
    "coefficients": _draw_coefficients,
}
