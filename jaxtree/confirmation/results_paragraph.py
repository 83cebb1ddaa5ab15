"""The results paragraph of a discover-then-confirm analysis."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxtree.conditional.stacked import StackedTree
from jaxtree.confirmation.options import ConfirmationOptions
from jaxtree.confirmation.printout import MODELS, format_number
from jaxtree.confirmation.subgroups import select_subgroups
from jaxtree.confirmation.tables import ConfirmationTables
from jaxtree.data.number_format import choose_format, format_p_value, format_quantity, format_value
from jaxtree.inference.model_estimates import INTERCEPT
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.rules import describe_leaves
from jaxtree.tree.tree import Tree

type TableRow = Any  # of `DataFrame.itertuples`


def describe_results(
    tree: Tree, pruned: Tree, summary: ConfirmationTables, quantities: Mapping[str, str], names: DisplayNames
) -> Iterator[str]:
    """Yield the sentences. `quantities` has each coefficient of a model-based tree in words."""
    split_count = tree.n_leaves - 1
    opening = f"The discovery tree had {format_quantity(split_count, 'split') if split_count else 'no split'}"
    if isinstance(tree, StackedTree) and tree.splits_grown > split_count:
        opening += f" ({tree.splits_grown} before the Stack/M correction)"
    if not split_count:
        yield f"{opening}, so there were no subgroups to confirm."
        return
    yield f"{opening} and {tree.n_leaves} leaves."
    for row in summary.to_frame("omnibus").itertuples():
        yield _describe_omnibus_test(row, tree.n_leaves, summary, names)
    types = {outcome.name: outcome.type for outcome in summary.outcomes}
    stumps = summary.iterate_stumps(summary.tables["splits"]["node"])
    for row, stump in zip(summary.to_frame("splits").itertuples(), stumps, strict=True):
        contrast = MODELS[types[row.outcome]][1]
        if summary.is_model_based and not np.isnan(row.p):
            contrast = f"the difference in {quantities[row.term]} was"
        rule = describe_leaves(stump, summary.predictors, names)[1]
        yield _describe_split(row, rule, names.get_name(row.outcome), contrast, summary)
    confirmed_count = summary.find_confirmed_nodes().sum()
    conclusion = "so no subgroup is supported"
    if confirmed_count:
        conclusion = f"and the pruned tree has {pruned.n_leaves} leaves"
    verb = "was" if confirmed_count == 1 else "were"
    splits = format_quantity(split_count, "split")
    yield f"In all, {confirmed_count} of {splits} {verb} confirmed, {conclusion}."
    if confirmed_count and summary.is_model_based:
        yield from _describe_subgroups(summary, quantities, names)


def _describe_omnibus_test(
    row: TableRow, leaf_count: int, summary: ConfirmationTables, names: DisplayNames
) -> str:
    outcome = names.get_name(row.outcome)
    if np.isnan(row.p):
        return f"The leaves could not be compared on {outcome} ({row.note})."
    leaves = "the leaves" if row.leaves == leaf_count else f"the {row.leaves} leaves that could be tested"
    subject = f"the model for {outcome}" if summary.is_model_based else outcome
    verb = "differed" if row.p < summary.options.alpha else "did not differ significantly"
    test = f"F({row.df1:g}, {row.df2:.1f}) = {row.F:.2f}, {format_p_value(row.p, summary.options.alpha)}"
    return f"In the confirmation sample, {subject} {verb} between {leaves}, {test}{_describe_smoothing(row)}."


def _describe_subgroups(
    summary: ConfirmationTables, quantities: Mapping[str, str], names: DisplayNames
) -> Iterator[str]:
    """The held-out coefficients in the leaves of the pruned tree; the intercept only if it is alone."""
    rules, table = select_subgroups(summary, names)
    terms = summary.list_tested_terms()
    for term in [term for term in terms if term != INTERCEPT] or terms:
        limits = table.loc[table["term"] == term, ["estimate", "lower", "upper"]].to_numpy()
        clauses = [
            f"{interval}, where {rule.replace('; ', ' and ')}"
            for interval, rule in zip(_format_intervals(limits, summary.options), rules, strict=True)
        ]
        yield f"In the confirmation sample, {quantities[term]} was {'; '.join(clauses)}."


def _describe_split(
    row: TableRow, rule: str, outcome: str, contrast: str, summary: ConfirmationTables
) -> str:
    options = summary.options
    subject = f"The split of node {row.node_id} (n = {row.n:,.0f}) by whether {rule}"
    if np.isnan(row.p):
        return f"{subject} could not be tested for {outcome} ({row.note})."
    verdict = "was confirmed" if row.confirmed else "was not confirmed"
    levels = f" ({row.level})" if isinstance(getattr(row, "level", None), str) else ""
    (interval,) = _format_intervals(np.array([[row.contrast, row.lower, row.upper]]), options)
    p_value = "adjusted " * (options.adjust != "none") + format_p_value(row.p_adj, options.alpha)
    numbers = f"{contrast}{levels} {interval}, {p_value}{_describe_smoothing(row)}"
    if summary.is_model_based and len(terms := summary.list_tested_terms()) > 1:
        tested = f"the {len(terms)} tested coefficients together"
        numbers = f"{p_value} for {tested}{', including the intercept' * (INTERCEPT in terms)}; "
        numbers += f"{contrast} {interval}"
    if options.within:
        verdict = f"was {'a ' * row.verdict.startswith('between')}{row.verdict}"
        if np.isnan(row.p_within):
            numbers += "; it could not be tested within clusters"
        else:
            numbers += f"; with fixed effects {format_number(row.contrast_within)}"
            numbers += f", {format_p_value(row.p_adj_within, options.alpha)}"
        if row.clusters_compared:
            clusters = format_quantity(row.clusters_compared, "cluster")
            numbers += f"; the same sign in {row.clusters_agreeing} of {clusters}"
    return f"{subject} {verdict} for {outcome}: {numbers}."


def _describe_smoothing(row: TableRow) -> str:
    return f" ({row.note})" if getattr(row, "separated", False) else ""


def _format_intervals(limits: np.ndarray, options: ConfirmationOptions) -> Iterator[str]:
    """Format each row of `limits` (estimate, lower, upper), all with one number of decimals."""
    number_format = choose_format(limits[:, 0], (limits[:, 2] - limits[:, 1]) / 2)
    for row in limits.tolist():
        estimate, lower, upper = (format_value(value, number_format) for value in row)
        yield f"{estimate}, {options.level * 100:g}% CI {lower} to {upper}"
