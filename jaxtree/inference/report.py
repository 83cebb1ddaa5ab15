"""Drafts of the methods and results paragraphs of a paper."""

import numpy as np

from jaxtree.data.number_format import format_p_value, format_quantity, join_words
from jaxtree.inference.estimates import NodeEstimates
from jaxtree.inference.methods import describe_growth, describe_size
from jaxtree.inference.model_estimates import INTERCEPT, ModelEstimates
from jaxtree.inference.table import NOT_ESTIMABLE, format_leaf_estimates
from jaxtree.mixed_trees.results import MixedTree
from jaxtree.tree.branches import count_retained_rows, get_branches
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.rules import describe_leaves
from jaxtree.tree.term_labels import add_term_labels
from jaxtree.tree.tree import Tree


def write_report(estimates: NodeEstimates, exponentiate: bool, level: float, names: DisplayNames) -> str:
    """Return the text of `Tree.report`."""
    tree = estimates.tree
    subgroups = _describe_subgroups(estimates, exponentiate, level, names)
    methods = [*describe_growth(tree, names), *_describe_intervals(estimates, names)]
    results = [
        _describe_sample(estimates, names),
        _describe_splits(tree, names),
        *describe_missing_values(tree, names),
        *subgroups,
    ]
    if isinstance(tree, MixedTree) and not np.isnan(tree.icc):
        results.append(f"The intraclass correlation within subgroups was {tree.icc:.2f}.")
    return f"Methods\n\n{' '.join(methods)}\n\nResults\n\n{' '.join(results)}"


def describe_missing_values(tree: Tree, names: DisplayNames) -> list[str]:
    """Return a sentence for each node that got, or kept, rows that lack a split variable."""
    nodes = tree._nodes
    predictors = tree._model.predictors
    names = add_term_labels(names, predictors)
    ids = tree._get_ids()
    sentences = []
    for node, count in enumerate(count_retained_rows(nodes)):
        if count:
            name = names.get_name(predictors[nodes.splits.variable[node]].name)
            sentences.append(
                f"Node {ids[node]} kept {describe_size(tree, count)} with {name} missing, which "
                "entered no subgroup below it."
            )
    children = np.flatnonzero(ids)[1:]
    for child, branch in zip(children, get_branches(nodes, predictors, children), strict=True):
        if branch.missing_count:
            rows = describe_size(tree, branch.missing_count)
            means = "" if branch.takes_missing else ", by surrogate splits"
            sentences.append(
                f"Node {ids[child]} got {rows} with {names.get_name(branch.variable.name)} missing{means}."
            )
    return sentences


def _describe_intervals(estimates: NodeEstimates, names: DisplayNames) -> list[str]:
    calibration = estimates.calibrate()
    if not calibration.resample_count:
        return []
    units = f"the clusters ({names.get_name(calibration.cluster)})" if calibration.cluster else "the rows"
    return [
        "To allow for the search, inference within subgroups was calibrated by growing the tree again on "
        f"{calibration.resample_count} bootstrap resamples of {units}."
    ]


def _describe_size(estimates: NodeEstimates, node: int, names: DisplayNames) -> str:
    clusters = [
        f"{format_quantity(counts[node], 'cluster')}" + f" of {names.get_name(name)}" * (not node)
        for name, counts in estimates.calibrate().cluster_counts.items()
    ]
    return describe_size(estimates.tree, estimates.sizes[node]) + f" in {join_words(clusters)}" * bool(
        clusters
    )


def _describe_sample(estimates: NodeEstimates, names: DisplayNames) -> str:
    tree = estimates.tree
    dropped = (
        f", after {format_quantity(tree.n_dropped, 'row')} with {tree._model.drop_reason} had been excluded"
    )
    return f"The analysis included {_describe_size(estimates, 0, names)}{dropped * bool(tree.n_dropped)}."


def _describe_splits(tree: Tree, names: DisplayNames) -> str:
    if tree.n_leaves == 1:
        return "The tree had no split."
    alpha = get_alpha(tree)
    names = add_term_labels(names, tree._model.predictors)
    splits = []
    for node, split in tree.nodes.query("not is_leaf").iterrows():
        details = filter(None, [f"node {node}", format_p_value(split["p_value"], alpha)])
        splits.append(f"{names.get_name(split['variable'])} ({', '.join(details)})")
    noun = "splits" if len(splits) > 1 else "a split"
    return f"The tree had {tree.n_leaves} subgroups, from {noun} on {join_words(splits)}."


def get_alpha(tree: Tree) -> float:
    """Return the level of the tests that grew `tree`; 0.05 if there were none."""
    model = tree._model
    options = getattr(model, "options", None) or getattr(model, "design").options  # noqa: B009
    return getattr(options, "alpha", 0.05)


def _describe_subgroups(
    estimates: NodeEstimates, exponentiate: bool, level: float, names: DisplayNames
) -> list[str]:
    tree = estimates.tree
    cells, p_values = format_leaf_estimates(estimates, exponentiate, level)
    labels = name_quantities(estimates, names, exponentiate)
    rules = describe_leaves(tree._nodes, tree._model.predictors, names)
    sentences = []
    for row, (leaf, rule) in enumerate(zip(estimates.leaves.tolist(), rules, strict=True)):
        clauses = []
        for term, label in enumerate(labels):
            is_proportion = bool(estimates.is_proportion[term])
            value = _format_result(cells[term][row], is_proportion, level, p_values[row, term])
            clauses.append(f"{label} was {value}")
        subgroup = (
            f"In node {leaf + 1} ({rule}; {_describe_size(estimates, leaf, names)})" if leaf else "Overall"
        )
        sentences.append(f"{subgroup}, {join_words(clauses)}.")
    return sentences


def name_quantities(estimates: NodeEstimates, names: DisplayNames, exponentiate: bool) -> list[str]:
    """Return each term as the subject of a sentence."""
    contrast = None
    if isinstance(estimates, ModelEstimates):
        scale_names = estimates.get_scale_names()
        contrast = "log " * (not exponentiate) + f"{scale_names[1]} for" if scale_names else "effect of"
    phrases = []
    for term, label in enumerate(estimates.describe_terms(names, exponentiate)):
        if estimates.is_proportion[term]:
            phrases.append(f"the proportion with {label.replace(': ', ' = ', 1)}")
        elif contrast and estimates.terms[term] != INTERCEPT:
            phrases.append(f"the {contrast} {label}")
        else:
            phrases.append(f"the {label[0].lower()}{label[1:]}")
    return phrases


def _format_result(cell: str, is_proportion: bool, level: float, p_value: float) -> str:
    estimate, _, interval = cell.removesuffix(")").partition(" (")
    if cell == NOT_ESTIMABLE or not interval:
        return cell
    unit = "%" * is_proportion
    details = filter(None, [f"{100 * level:g}% CI {interval}{unit}", format_p_value(p_value, 1 - level)])
    return f"{estimate}{unit} ({', '.join(details)})"
