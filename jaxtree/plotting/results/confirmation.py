"""The plots of confirmations and discoveries."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jaxtree.confirmation.discovery import Discoveries, Discovery
from jaxtree.confirmation.outcomes import COEFFICIENTS, Outcome
from jaxtree.confirmation.printout import MODELS
from jaxtree.confirmation.results import Confirmation, Confirmations
from jaxtree.data.number_format import format_count, format_p_value
from jaxtree.inference.model_estimates import INTERCEPT, ModelEstimates
from jaxtree.inference.terms import describe_coefficients
from jaxtree.model_based.results import ModelTree
from jaxtree.plotting import estimates
from jaxtree.plotting.dispatch import PlotKinds
from jaxtree.plotting.estimates import Intervals
from jaxtree.plotting.grid import draw_grid
from jaxtree.plotting.options import get_names
from jaxtree.plotting.overview import draw_overview
from jaxtree.plotting.panel import Panel
from jaxtree.plotting.results.tree import (
    NodeContents,
    NodeViews,
    draw_fitted_tree,
    format_branches,
    format_estimate_line,
    get_node_views,
    prepare_tree_columns,
)
from jaxtree.plotting.style import LegendEntry
from jaxtree.tree.tree import Tree

_LIMITS = ("lower", "upper")


def _describe_level(confirmation: Confirmation) -> str:
    return f"with {confirmation._summary.options.level * 100:g}% interval"


def _describe_terms(confirmation: Confirmation, tree: Tree | None) -> dict[str, str]:
    """Return the label of each coefficient of a model tree. `labels=` needs the `tree` to rename a level."""
    names = get_names()
    if isinstance(tree, ModelTree):
        return describe_coefficients(tree._model.design.regression, names, "Intercept")
    outcome = confirmation._summary.outcomes[0]
    labels = {}
    for term, label in zip(outcome.levels, outcome.term_labels, strict=False):
        labels[term] = label if names.get_name(term) == term else names.get_name(term)
    return labels


def _describe_scale(tree: Tree | None) -> str:
    """Return a sentence if the coefficients of `tree` are logarithms, as in a logistic model."""
    scale_names = ModelEstimates(tree).get_scale_names() if isinstance(tree, ModelTree) else None
    return f"An effect is a log {scale_names[1]}." if scale_names else ""


def _describe_joint_test(confirmation: Confirmation) -> str:
    """Return a sentence if a split's p-value covers more than the coefficient that is drawn."""
    summary = confirmation._summary
    terms = summary.list_tested_terms() if summary.is_model_based else []
    if len(terms) < 2:
        return ""
    intercept = ", including the intercept" * (INTERCEPT in terms)
    return f"Each held-out p-value tests {len(terms)} coefficients together{intercept}."


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _draw_contrasts(confirmation: Confirmation, tree: Tree | None = None) -> Figure:
    summary = confirmation._summary
    splits = confirmation.splits
    if splits.empty:
        return _draw_leaves(confirmation, tree, "The tree has no split, so there is nothing to confirm.")
    term_labels = _describe_terms(confirmation, tree)
    suffixes = ("", "_within") if summary.options.within else ("",)
    panels = [
        _create_contrast_panel(
            confirmation, outcome, splits[splits["outcome"] == outcome.name], suffix, term_labels
        )
        for outcome in summary.outcomes
        for suffix in suffixes
    ]
    legend = [LegendEntry("confirmed", estimates.SOLID), LegendEntry("not confirmed", estimates.HOLLOW)]
    is_adjusted = summary.options.adjust != "none"
    note = "The p-values are adjusted for multiple tests; the intervals are not." if is_adjusted else ""
    note = _join_sentences(_describe_scale(tree), _describe_joint_test(confirmation), note)
    return draw_grid(panels, 1, legend, note, "Prune the tree")


def _describe_splits(confirmation: Confirmation, indices: np.ndarray) -> list[str]:
    """Return the label of each split, as in "Node 1, age: > 50 vs ≤ 50"."""
    nodes = confirmation._summary.nodes
    predictors = confirmation._summary.predictors
    names = [get_names().get_name(predictors[i].name) for i in nodes.splits.variable[indices]]
    right_rules = format_branches(nodes, predictors, nodes.get_right_children()[indices])
    left_rules = format_branches(nodes, predictors, indices + 1)
    parts = zip(indices, names, right_rules, left_rules, strict=True)
    return [f"Node {index + 1}, {name}: {right} vs {left}" for index, name, right, left in parts]


def _create_contrast_panel(
    confirmation: Confirmation,
    outcome: Outcome,
    tests: pd.DataFrame,
    suffix: str,
    term_labels: Mapping[str, str],
) -> Panel:
    """`suffix` ends the names of the columns of `tests` that are drawn: "" or "_within"."""
    options = confirmation._summary.options
    names = get_names()
    labels = _describe_splits(confirmation, tests["node_id"].to_numpy() - 1)
    if outcome.type in ("nominal", COEFFICIENTS):
        levels = tests.get("term" if outcome.type == COEFFICIENTS else f"level{suffix}", [])
        for row, level in enumerate(levels):
            if pd.notna(level):
                labels[row] += f"\n({term_labels.get(level) or names.get_level(outcome.name, level)})"
    title = names.get_name(outcome.name)
    if suffix:
        title += f", within {names.get_name(str(options.cluster))}"
    panel = estimates.create_forest_panel(
        labels,
        Intervals.from_table(tests, *(name + suffix for name in ("contrast", *_LIMITS))),
        f"{MODELS[outcome.type][1].capitalize()} {_describe_level(confirmation)}",
        title,
        solid=tests["confirmed"].to_numpy(bool),
    )
    remarks = [
        "not tested" if np.isnan(p_value) else f"{interval}, {format_p_value(p_value, options.alpha)}"
        for interval, p_value in zip(panel.remarks, tests[f"p_adj{suffix}"], strict=True)
    ]
    return panel._replace(remarks=remarks)


def _draw_leaves(confirmation: Confirmation, tree: Tree | None = None, note: str = "") -> Figure:
    table = confirmation.nodes
    names = get_names()
    term_labels = _describe_terms(confirmation, tree)
    panels = []
    for outcome in confirmation._summary.outcomes:
        outcome_rows = table[table["outcome"] == outcome.name]
        level_count = len(outcome.levels) or 1
        is_binary = level_count == 2 and outcome.type != COEFFICIENTS  # one proportion implies the other
        for code in range(1 if is_binary else 0, level_count):
            rows = outcome_rows.iloc[code::level_count]
            sizes = zip(rows["node_id"], rows["n"], strict=True)
            labels = [f"Node {node_id} (n = {format_count(size)})" for node_id, size in sizes]
            quantity = "Mean"
            title = names.get_name(outcome.name)
            if outcome.type == COEFFICIENTS:
                quantity = "Coefficient"
                title = term_labels.get(outcome.levels[code], outcome.levels[code])
            elif outcome.levels:
                quantity = "Proportion"
                title += f" = {names.get_level(outcome.name, outcome.levels[code])}"
            axis = f"{quantity} {_describe_level(confirmation)}"
            intervals = Intervals.from_table(rows, "estimate", *_LIMITS)
            panels.append(estimates.create_forest_panel(labels, intervals, axis, title, reference=None))
    return draw_grid(panels, 1, note=_join_sentences(note, _describe_scale(tree)), advice="Prune the tree")


def _draw_discovery_tree(
    is_pruned: bool,
    discovery: Discovery,
    *,
    leaves: str | None = None,
    inner: str | bool | None = None,
    maxdepth: int | None = None,
    orientation: str = "auto",
) -> Figure:
    tree = discovery.pruned if is_pruned else discovery.tree
    confirmation = discovery.confirmation
    inner_nodes = np.flatnonzero(tree._nodes.size > 1).tolist()
    # Pruning renumbers the nodes, so descend both trees together to find each node's id in the grown one.
    grown_ids = np.ones(len(tree._nodes.size), int)
    right_children = tree._nodes.get_right_children()
    grown_right_children = confirmation._summary.nodes.get_right_children()
    for node in inner_nodes:
        grown_ids[node + 1] = grown_ids[node] + 1
        grown_ids[right_children[node]] = grown_right_children[grown_ids[node] - 1] + 1
    tests = dict(iter(confirmation.splits.groupby("node_id")))
    alpha = confirmation._summary.options.alpha
    verdicts = {node: _describe_verdict(tests[grown_ids[node]], alpha) for node in inner_nodes}
    views = get_node_views(tree)
    choices = {"holdout": lambda nodes: _show_held_out(confirmation, tree, grown_ids[nodes]), **views.choices}
    return draw_fitted_tree(
        tree, NodeViews(choices, "holdout", views.weighted), leaves, inner, maxdepth, orientation, verdicts
    )


def _describe_verdict(tests: pd.DataFrame, alpha: float) -> tuple[bool, list[str]]:
    """Return whether one split is confirmed, and the lines of its node, from its `tests` of all outcomes."""
    if tests["p_adj"].isna().all():
        return False, ["not tested"]
    # Within clusters both tests must pass, so the larger p-value decides.
    p_value = tests.filter(["p_adj", "p_adj_within"]).max(axis=1, skipna=False).min()
    lines = [f"held out: {format_p_value(p_value, alpha)}"] if pd.notna(p_value) else []
    if tests["confirmed"].any():
        return True, [*lines, "confirmed"]
    if "verdict" in tests and (tests["verdict"] == "between-cluster difference").any():
        return False, [*lines, "between clusters only"]
    return False, [*lines, "not confirmed"]


def _show_held_out(confirmation: Confirmation, tree: Tree, ids: np.ndarray) -> NodeContents:
    table = pd.concat([confirmation.nodes, confirmation.inner_nodes]).set_index("node_id")
    outcomes = confirmation._summary.outcomes
    names = get_names()
    sizes = table["n"].groupby(level=0).max()
    lines = [[f"held out: n = {format_count(sizes[node])}" for node in ids]]
    panels = []

    def read_intervals(rows: pd.DataFrame, node_ids: np.ndarray | list[int]) -> Intervals:
        return Intervals.from_table(rows.loc[node_ids], "estimate", *_LIMITS)

    for outcome in outcomes:
        outcome_rows = table[table["outcome"] == outcome.name]
        if outcome.type != COEFFICIENTS:
            groups = [read_intervals(outcome_rows, [node]) for node in ids]
            levels = [names.get_level(outcome.name, level) for level in outcome.levels]
            title = f"{names.get_name(outcome.name)}, held out"
            panels.append(estimates.create_interval_panels(groups, title, levels))
            if len(outcomes) == 1 and not levels:
                lines.append(read_intervals(outcome_rows, ids).format_labels())
            continue
        # Each tested coefficient gets a separate axis. The intercept is shown only if it is the only one.
        terms = confirmation._summary.list_tested_terms() or outcome.levels
        term_labels = _describe_terms(confirmation, tree)
        for term in [term for term in terms if term != INTERCEPT] or terms:
            term_rows = outcome_rows[outcome_rows["term"] == term]
            groups = [read_intervals(term_rows, [node]) for node in ids]
            label = term_labels.get(term, term)
            panels.append(estimates.create_interval_panels(groups, label, zero=term != INTERCEPT))
            intervals = read_intervals(term_rows, ids).format_labels()
            lines.append([format_estimate_line(label, interval) for interval in intervals])
    level = confirmation._summary.options.level * 100
    quantity = "coefficients" if confirmation._summary.is_model_based else "estimates"
    note = _join_sentences(
        f"Panels show the held-out rows' {quantity} with {level:g}% intervals.",
        _describe_scale(tree),
        _describe_joint_test(confirmation),
    )
    return NodeContents(lines, panels, note=note)


def draw_fits_overview(fits: Confirmations | Discoveries) -> Figure:
    table = fits.table()
    titles = {"n_splits": "Splits grown", "n_confirmed": "Splits confirmed"}
    if isinstance(fits, Discoveries):
        table = prepare_tree_columns(table)[0]
        titles["root_variable"] = "Root variable, after pruning"
    for column in table:
        if column.startswith("omnibus_p"):  # with several outcomes, as in "omnibus_p_y"
            outcome = column.removeprefix("omnibus_p").removeprefix("_")
            titles[column] = "Omnibus p-value" + (f" of {get_names().get_name(outcome)}" if outcome else "")
    return draw_overview(table, titles, whole=["n_splits", "n_confirmed"])


CONFIRMATION_KINDS: PlotKinds = {"contrasts": _draw_contrasts, "leaves": _draw_leaves}
DISCOVERY_KINDS: PlotKinds = {
    "tree": partial(_draw_discovery_tree, False),
    "pruned": partial(_draw_discovery_tree, True),
    "contrasts": lambda discovery: _draw_contrasts(discovery.confirmation, discovery.tree),
    "leaves": lambda discovery: _draw_leaves(discovery.confirmation, discovery.tree),
}
