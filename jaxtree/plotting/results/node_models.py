"""Panels of the rows and the fitted model in the nodes of a model-based tree."""

import numpy as np

from jaxtree.data.number_format import format_quantity
from jaxtree.model_based.partial_fits import Axis, PartialFits
from jaxtree.model_based.results import ModelTree
from jaxtree.plotting import scales, scatter
from jaxtree.plotting.options import get_names
from jaxtree.plotting.panel import Panel
from jaxtree.plotting.results.conditional import compute_weighted_boxes
from jaxtree.plotting.results.observed import describe_response
from jaxtree.plotting.results.tree import NodeContents
from jaxtree.plotting.style import LegendEntry, get_series_style

_MAX_SERIES = 4
_MAX_SUBJECTS = 60
_LINE_POINT_COUNT = 50
_BIN_COUNT = 8


def is_binomial(tree: ModelTree) -> bool:
    family = tree._model.design.likelihood.family
    return bool(family and family.name == "binomial")


def get_term_columns(tree: ModelTree) -> list[list[str]]:
    """Return the columns in each term of the node model."""
    design = tree._model.design
    return [
        [name for part in design.regression.x[index].term for name in part.names()] for index in design.local
    ]


def create_partial_fits(tree: ModelTree, nodes: np.ndarray) -> PartialFits:
    node_statistics = tree._nodes.node_statistics
    local = tree._model.design.local
    coefficients = node_statistics["coefficients"][:, : len(local)]
    if "all_coefficients" in node_statistics:
        # With `like_r`, inner nodes have no global effects, and get those of the last node, which is a leaf.
        stored = node_statistics["all_coefficients"]
        all_coefficients = np.where(np.isnan(stored), stored[-1], stored)
        all_coefficients[:, local] = coefficients
        coefficients = all_coefficients
    return PartialFits(tree, nodes, coefficients)


def show_fits(tree: ModelTree, growth: bool | None, nodes: np.ndarray) -> NodeContents:
    """A panel for each regressor. With `growth` None, a subject's rows are joined if they are visits."""
    fits = create_partial_fits(tree, nodes)
    terms = get_term_columns(tree)
    names = list(dict.fromkeys(name for term in terms for name in term))
    numeric = [name for name in names if fits.axes[name].levels is None]
    if growth and not numeric:
        numeric = [name for name in names if not fits.axes[name].variable.categorical][:1]
        if not numeric:
            raise ValueError("leaves='growth' needs a numeric regressor, such as time, in the node model")
    growth = bool(numeric) and (_has_visits(tree, fits, numeric[0]) if growth is None else growth)
    # A factor that interacts with a number gives a line for each level, in place of a separate panel.
    factors = [
        name for name in names if name not in numeric and len(_get_levels(fits.axes[name])) <= _MAX_SERIES
    ]
    by = next(
        (name for name in factors if any(name in term and {*term} & {*numeric} for term in terms)), None
    )
    panels = [
        _create_numeric_panels(tree, fits, name, by, growth and name == numeric[0])
        if name in numeric
        else _create_factor_panels(tree, fits, name)
        for name in names
        if name != by
    ] or [_create_factor_panels(tree, fits, None)]
    legend = [scatter.FITTED] if len(numeric) < len(panels) else []
    for index, label in enumerate(_get_level_labels(fits.axes[by]) if by else ()):
        legend.append(
            LegendEntry(f"{get_names().get_name(str(by))} = {label}", get_series_style(index, marker="none"))
        )
    is_binned = bool(numeric) and is_binomial(tree)
    notes = []
    if len(fits.axes) > bool(names) + bool(by):
        notes.append("Other regressors are held at the node's mean or commonest level.")
    if is_binned:
        notes.append("Points are proportions in groups of rows.")
    if growth:
        notes.append(f"Thin lines are subjects, at most {_MAX_SUBJECTS} in a node.")
    if len(numeric) > growth and not is_binned:
        notes.append(scatter.describe_sampling(fits.count.max()))
    lines = [_count_subjects(fits)] if growth else []
    return NodeContents(lines, panels, legend, " ".join(filter(None, notes)))


def _count_subjects(fits: PartialFits) -> list[str]:
    by_node = np.split(fits.subjects, fits.count.cumsum()[:-1])
    return [format_quantity(len(np.unique(subjects)), "subject") for subjects in by_node]


def _has_visits(tree: ModelTree, fits: PartialFits, name: str) -> bool:
    """Return whether subjects share their times, have each at most once, and stay in one leaf."""
    design = tree._model.design
    if is_binomial(tree) or not (design.regression.groupings or design.options.cluster):
        return False
    times, time_codes = np.unique(fits.axes[name].values, return_inverse=True)
    subjects_by_node = fits.subjects * len(fits.count) + fits.node
    visit_count = len(np.unique(subjects_by_node * len(times) + time_codes))
    membership_count = len(np.unique(fits.subjects * len(tree._nodes.size) + fits.leaf))
    has_common_times = 4 * len(times) <= len(time_codes) == visit_count
    return has_common_times and membership_count == len(np.unique(fits.subjects))


def _get_levels(axis: Axis) -> np.ndarray:
    assert axis.levels is not None
    return axis.levels


def _get_level_labels(axis: Axis) -> list[str]:
    variable = axis.variable
    if variable.kind == "numeric":
        return [get_names().get_level(variable.name, level) for level in _get_levels(axis).tolist()]
    return [get_names().get_value(variable, level) for level in _get_levels(axis)]


def _get_response_title(tree: ModelTree, is_adjusted: bool) -> str:
    return describe_response(tree._model.design.regression) + (", adjusted" if is_adjusted else "")


def _create_numeric_panels(
    tree: ModelTree, fits: PartialFits, name: str, by: str | None, growth: bool
) -> list[Panel]:
    names = [name, by] if by else [name]
    x = fits.axes[name].values
    y = fits.compute_partial_residuals(names)
    levels = _get_levels(fits.axes[by]) if by else [np.nan]
    groups = []
    for node, node_rows in enumerate(np.split(np.arange(len(x)), fits.count.cumsum()[:-1])):
        group = []
        for level in levels:
            rows = node_rows[fits.axes[by].values[node_rows] == level] if by else node_rows
            limits = (x[rows].min(), x[rows].max()) if len(rows) else (np.nan, np.nan)
            line_x = np.linspace(*limits, _LINE_POINT_COUNT)
            regressor_values = dict(zip(names, (line_x, np.full(len(line_x), level)), strict=False))
            line = (line_x, fits.compute_mean(np.full(len(line_x), node), regressor_values))
            if is_binomial(tree):
                points = scatter.compute_bin_means(x[rows], y[rows], fits.weights[rows], _BIN_COUNT)
                group.append(scatter.FittedSeries(*points, *line))
            elif growth:
                subjects = np.unique(fits.subjects[rows])
                subjects = subjects[scatter.sample_rows(len(subjects), _MAX_SUBJECTS // len(levels))]
                rows = rows[np.isin(fits.subjects[rows], subjects)]
                group.append(scatter.FittedSeries(x[rows], y[rows], *line, fits.subjects[rows]))
            else:
                rows = rows[scatter.sample_rows(len(rows), scatter.MAX_POINTS // len(levels))]
                group.append(scatter.FittedSeries(x[rows], y[rows], *line))
        groups.append(group)
    y_title = _get_response_title(tree, len(fits.axes) > len(names))
    return scatter.create_fit_panels(groups, get_names().get_name(name), y_title, is_binomial(tree))


def _create_factor_panels(tree: ModelTree, fits: PartialFits, name: str | None) -> list[Panel]:
    """With no `name`, all of a node's rows are one level."""
    node_count = len(fits.count)
    x = scales.create_blank()
    cells = fits.node
    regressor_values = {}
    if name is not None:
        axis = fits.axes[name]
        levels = _get_levels(axis)
        x = scales.create_categorical(_get_level_labels(axis), get_names().get_name(name))
        regressor_values[name] = np.tile(levels, node_count)
        cells = cells * len(levels) + levels.searchsorted(axis.values)
    level_count = len(x.ticks) or 1
    y = fits.compute_partial_residuals(list(regressor_values))
    counts = np.bincount(cells, minlength=node_count * level_count)
    means = fits.compute_mean(np.arange(node_count).repeat(level_count), regressor_values)
    fitted = np.where(counts > 0, means, np.nan).reshape(node_count, -1)
    title = _get_response_title(tree, len(fits.axes) > len(regressor_values))
    if is_binomial(tree):
        successes, trials = (
            np.bincount(cells, terms, len(counts)) for terms in (fits.weights * y, fits.weights)
        )
        proportions = successes / np.where(counts, trials, np.nan)
        return scatter.create_level_panels(proportions.reshape(node_count, -1), fitted, x, title)
    order = cells.argsort(kind="stable")
    boxes = compute_weighted_boxes(y[order], fits.weights[order], counts)
    by_node = [boxes[first : first + level_count] for first in range(0, len(boxes), level_count)]
    return scatter.create_level_panels(by_node, fitted, x, title)
