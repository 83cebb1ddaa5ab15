"""The plots of a conditional inference tree."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from jaxtree.conditional.imputed_model import ImputedModel
from jaxtree.conditional.leaves import TrainingRows
from jaxtree.conditional.quantiles import compute_weighted_quantiles
from jaxtree.conditional.results import ConditionalTree
from jaxtree.data.columns import Column, Variable
from jaxtree.data.frames import AnyFrame
from jaxtree.data.number_format import format_percent, format_quantity
from jaxtree.inference.mean_estimates import ConditionalEstimates, SurvivalEstimates
from jaxtree.plotting import distributions
from jaxtree.plotting.dispatch import PlotKinds
from jaxtree.plotting.estimates import Intervals, create_interval_panels
from jaxtree.plotting.options import get_names
from jaxtree.plotting.panel import Panel
from jaxtree.plotting.results.observed import draw_agreement, draw_new_agreement, get_level_labels
from jaxtree.plotting.results.splits import draw_split_statistics
from jaxtree.plotting.results.tree import (
    NodeContents,
    NodeViews,
    describe_intervals,
    draw_default_tree,
    format_branch,
    get_node_views,
)
from jaxtree.plotting.survival import create_survival_panels
from jaxtree.plotting.text import format_numbers
from jaxtree.tree.branches import Branch
from jaxtree.tree.rounding import shorten_cuts
from jaxtree.tree.splits import LEFT, RIGHT, Surrogate

_MAX_LISTED_CLASSES = 6
_MAX_DEFAULT_BARS = 40


def get_plot_kinds(tree: ConditionalTree) -> PlotKinds:
    kinds: PlotKinds = {"tree": draw_default_tree, "splits": draw_split_statistics}
    return kinds if tree._model.design.formula.censored else {**kinds, "observed": _draw_observed}


@get_node_views.register
def _get_conditional_views(tree: ConditionalTree) -> NodeViews:
    responses = tree._model.responses
    if tree._model.design.formula.censored:
        choices = {"survival": _show_survival, "summary": _show_medians}
        without_rows = "summary"
    elif all(response.categorical for response in responses):
        choices = {"bars": _show_means, "summary": _show_summary}
        without_rows = "bars"
    else:
        choices = {"box": _show_boxes, "mean": _show_means, "summary": _show_summary}
        without_rows = "mean"
    if max(len(response.levels) for response in responses) > _MAX_DEFAULT_BARS:
        choices = {"summary": _show_summary} | choices
        without_rows = "summary"
    if tree._nodes.splits.surrogates:
        choices["surrogates"] = _show_surrogates
    weighted = tree._model.design.training_data.weights is not None
    return NodeViews({name: partial(show, tree) for name, show in choices.items()}, without_rows, weighted)


def compute_weighted_boxes(
    values: np.ndarray, weights: np.ndarray, counts: np.ndarray
) -> list[distributions.Box]:
    """Return the box of each run of `counts` rows."""
    quartiles = compute_weighted_quantiles(values, weights, counts, np.array([0.25, 0.5, 0.75]))
    return list(map(distributions.Box.from_values, np.split(values, counts.cumsum()[:-1]), quartiles))


def _iterate_responses(
    tree: ConditionalTree, nodes: np.ndarray, *, intervals: bool
) -> Iterator[tuple[Variable, Intervals]]:
    """Yield each response with its means or class probabilities in the `nodes`: (nodes, columns)."""
    estimates = ConditionalEstimates(tree)
    if intervals and not estimates.is_proportion.all():
        limits = Intervals(*estimates.compute_available_intervals(implicit=True)[:3])
    else:
        limits = Intervals(*[estimates.get_estimates()] * 3)
    first = 0
    for response in tree._model.responses:
        stop = first + (len(response.levels) or 1)
        yield response, limits.take(np.s_[tree._get_ids()[nodes] - 1, first:stop])
        first = stop


def _get_title(tree: ConditionalTree, response: Variable) -> str:
    center_by = tree._model.stacking.center_by if isinstance(tree._model, ImputedModel) else None
    name = get_names().get_name(response.name)
    return name if center_by is None else f"{name}, centred within {get_names().get_name(center_by)}"


def _get_imputation_count(tree: ConditionalTree) -> int:
    return tree._model.stacking.m if isinstance(tree._model, ImputedModel) else 1


def _write_note(tree: ConditionalTree, has_intervals: bool = False) -> str:
    count = _get_imputation_count(tree)
    note = f"Of {count:,} imputations, stacked; n is per imputation. " if count > 1 else ""
    return (note + (describe_intervals(tree) if has_intervals else "")).strip()


def _create_bars(response: Variable, means: Intervals) -> list[Panel]:
    return distributions.create_class_bars(
        means.estimate, get_level_labels(response), get_names().get_name(response.name)
    )


def _show_boxes(tree: ConditionalTree, nodes: np.ndarray) -> NodeContents:
    rows = TrainingRows(tree._model.design, tree._nodes, nodes)
    columns = tree._model.design.training_data.responses
    panels = []
    for (response, means), column in zip(
        _iterate_responses(tree, nodes, intervals=False), columns, strict=True
    ):
        if response.categorical:
            panels.append(_create_bars(response, means))
        else:
            boxes = compute_weighted_boxes(rows.read(column.values), rows.weights, rows.count)
            panels.append(distributions.create_box_panels(boxes, _get_title(tree, response)))
    return NodeContents(panels=panels, note=_write_note(tree))


def _show_means(tree: ConditionalTree, nodes: np.ndarray) -> NodeContents:
    panels = []
    for response, means in _iterate_responses(tree, nodes, intervals=True):
        if response.categorical:
            panels.append(_create_bars(response, means))
        else:
            groups = [means.take(i) for i in range(len(nodes))]
            panels.append(create_interval_panels(groups, f"Mean {_get_title(tree, response)}"))
    has_means = not all(response.categorical for response in tree._model.responses)
    lines = _show_summary(tree, nodes).lines if has_means and len(panels) == 1 else ()
    return NodeContents(lines, panels, note=_write_note(tree, has_means))


def _show_summary(tree: ConditionalTree, nodes: np.ndarray) -> NodeContents:
    responses = tree._model.responses
    lines = []
    for response, means in _iterate_responses(tree, nodes, intervals=True):
        name = get_names().get_name(response.name)
        if response.categorical:
            heading = f"{name}\n" if len(responses) > 1 else ""
            lines.append(
                [heading + _format_proportions(get_level_labels(response), row) for row in means.estimate]
            )
        else:
            heading = name if len(responses) > 1 else "Mean"
            lines.append([f"{heading}: {label}" for label in means.take(np.s_[:, 0]).format_labels()])
    return NodeContents(
        lines, note=_write_note(tree, not all(response.categorical for response in responses))
    )


def _format_proportions(levels: Sequence[str], proportions: np.ndarray) -> str:
    listed = np.sort(np.argsort(-proportions, stable=True)[:_MAX_LISTED_CLASSES])
    lines = [f"{levels[code]}: {format_percent(proportions[code])}" for code in listed]
    if len(listed) < len(levels):
        lines.append(f"others: {format_percent(1 - proportions[listed].sum())}")
    return "\n".join(lines)


def _show_medians(tree: ConditionalTree, nodes: np.ndarray) -> NodeContents:
    events, medians = (tree._nodes.node_statistics[name][nodes] for name in ("events", "median"))
    labels = zip(np.isinf(medians), format_numbers(medians), strict=True)
    lines = [
        [format_quantity(count, "event") for count in events],
        ["median not reached" if is_infinite else f"median = {label}" for is_infinite, label in labels],
    ]
    return NodeContents(lines, note=_write_note(tree))


def _show_survival(tree: ConditionalTree, nodes: np.ndarray) -> NodeContents:
    estimates = SurvivalEstimates(tree)
    calibration = estimates.calibrate_if_possible(implicit=True)
    indices = tree._get_ids()[nodes] - 1
    bands = [estimates.compute_band(i, calibration.scale[i, 0] if calibration else np.nan) for i in indices]
    panels = create_survival_panels(bands, get_names().get_name(tree._model.design.formula.responses[0]))
    return _show_medians(tree, nodes)._replace(panels=[panels], note=_write_note(tree, has_intervals=True))


def _show_surrogates(tree: ConditionalTree, nodes: np.ndarray) -> NodeContents:
    predictors = tree._model.predictors

    def format_surrogate(surrogate: Surrogate, node: int) -> str:
        if surrogate.variable[node] < 0:
            return ""
        variable = predictors[surrogate.variable[node]]
        branch = Branch.from_split(variable, surrogate, node, RIGHT if surrogate.reverses[node] else LEFT)
        name = get_names().get_name(variable.name)
        if branch.operator == "in":
            name += " in" if len(branch.values) > 1 else " ="
        return f"{name} {format_branch(branch)} ({format_percent(surrogate.agreement[node])})"

    surrogates = [
        surrogate._replace(cut=shorten_cuts(surrogate, predictors))
        for surrogate in tree._nodes.splits.surrogates
    ]
    note = "Surrogates are in order, with the values that go left and their agreement with the split."
    return NodeContents(
        [[format_surrogate(surrogate, node) for node in nodes.tolist()] for surrogate in surrogates],
        note=note,
    )


def _draw_observed(tree: ConditionalTree, *, data: AnyFrame | None = None) -> Figure:
    if data is not None:
        if isinstance(tree._model, ImputedModel) and tree._model.stacking.center_by:
            raise ValueError("a tree with center_by= predicts centred responses, which data= does not hold")
        return draw_new_agreement(tree._model.responses, tree.predict(data), data)
    leaves = np.flatnonzero(tree._nodes.size == 1)
    rows = TrainingRows(tree._model.design, tree._nodes, leaves)
    responses = [
        Column(variable, rows.read(values)) for variable, values in tree._model.design.training_data.responses
    ]
    predictions = tree._model.predict_nodes(tree._nodes.node_statistics, "response").take(
        leaves.repeat(rows.count)
    )
    return draw_agreement(
        responses, predictions, rows.weights / _get_imputation_count(tree), "Training rows."
    )
