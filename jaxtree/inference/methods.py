"""The sentences of a report that say how a tree was grown."""

import math
from collections.abc import Iterable
from functools import singledispatch

import numpy as np

from jaxtree.conditional.imputed_model import ImputedTree
from jaxtree.conditional.results import ConditionalTree
from jaxtree.conditional.stacked import StackedTree
from jaxtree.data.columns import Variable
from jaxtree.data.number_format import format_count, format_quantity, join_words
from jaxtree.model_based.results import ModelTree
from jaxtree.multibinary.results import MultibinaryTree
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.term_labels import describe_expression
from jaxtree.tree.tree import Tree
from jaxtree.version import __version__

_SOFTWARE = f"with jaxtree {__version__}"


def list_variables(tree: Tree) -> list[Variable]:
    """Return the responses and the partitioning variables of `tree`."""
    design = tree._model.design  # pyrefly: ignore[missing-attribute]
    responses = design.regression.responses if isinstance(tree, ModelTree) else design.training_data.responses
    return [*(column.variable for column in responses), *tree._model.predictors]


def get_case_weights(tree: Tree) -> str | None:
    """Return the name of the weights whose sums are the node sizes, or None if the sizes count rows."""
    if isinstance(tree, ConditionalTree):
        weights = tree._model.design.training_data.weights
        return weights.variable.name if weights else None
    if not isinstance(tree, ModelTree):
        return None
    design = tree._model.design
    are_precisions = design.likelihood.linear and design.regression.groupings
    counts_rows = (are_precisions or _has_trial_weights(tree)) and not design.options.like_r
    return None if counts_rows else design.options.weights


def _has_trial_weights(tree: ModelTree) -> bool:
    """Return whether the sizes of a binomial tree count rows, as they do if its weights are trials.

    The response would show that too, but a saved tree may lack it.
    """
    design = tree._model.design
    family = design.likelihood.family
    if not family or family.name != "binomial" or len(design.regression.responses) > 1:
        return False
    sizes = tree._nodes.node_statistics["n"] * design.imputation_count
    return bool(sizes[0] <= design.lengths[tree._model.dataset or 0] and np.allclose(sizes, sizes.round()))


@singledispatch
def describe_growth(tree: Tree, names: DisplayNames) -> list[str]:
    """Return the sentences on the model, the partitioning variables and the stopping rules of `tree`."""
    raise TypeError(f"a {type(tree).__name__} has no report")


@describe_growth.register
def _describe_conditional_growth(tree: ConditionalTree, names: DisplayNames) -> list[str]:
    design = tree._model.design
    options = tree._model.options
    responses = _describe_variables(tree, design.formula.responses, names)
    outcome = (
        f"{responses[0]} (right-censored), by log-rank scores,"
        if design.formula.censored
        else join_words(responses)
    )
    sentences = [
        f"We fitted a conditional inference tree (Hothorn, Hornik and Zeileis 2006) for {outcome} "
        f"{_SOFTWARE}.",
        _describe_candidates(tree, names),
    ]
    if isinstance(tree, StackedTree):
        sentences.append(
            f"The tree was grown on {tree.m} stacked imputations, with each statistic divided by {tree.m}."
        )
    elif isinstance(tree, ImputedTree):
        sentences.append(f"Each test was pooled over {tree.m} imputations.")
    if design.clustered:
        cluster_name = names.get_name(design.training_data.auxiliary_columns[-1].variable.name)
        sentences.append(f"Tests compared rows within each {cluster_name}.")
    if options.testtype == "teststatistic":
        sentences.append(f"A node was split if a test statistic exceeded {options.mincriterion:g}.")
    else:
        test = "a permutation test" + f" with {options.nresample:,} resamples" * options.permutes
        sentences.append(
            _describe_test(f"{test} of independence", options.alpha, options.testtype != "univariate")
        )
    return [
        *sentences,
        *_describe_weights(tree, names),
        _describe_limits(tree, options.minbucket, options.maxdepth),
    ]


@describe_growth.register
def _describe_multibinary_growth(tree: MultibinaryTree, names: DisplayNames) -> list[str]:
    options = tree._model.options
    outcomes = join_words(_describe_variables(tree, tree._model.design.formula.responses, names))
    criterion = (
        "likelihood of a quadratic exponential model"
        if options.criterion == "likelihood"
        else "determinant of the outcomes' covariance"
    )
    sentences = [
        f"We fitted a tree for the binary outcomes {outcomes} (Zhang 1998) {_SOFTWARE}.",
        _describe_candidates(tree, names),
        f"Each split was chosen by the {criterion}.",
        _describe_limits(
            tree, float(options.get_min_child_weight(tree._nodes.node_statistics["n"])[0]), options.maxdepth
        ),
    ]
    if options.folds:
        sentences.append(
            f"The tree was pruned by cost-complexity, with {options.folds}-fold cross-validation."
        )
    return sentences


@describe_growth.register
def _describe_model_growth(tree: ModelTree, names: DisplayNames) -> list[str]:
    design = tree._model.design
    regression = design.regression
    family = design.likelihood.family
    kind = "model-based tree"
    if family:
        kind = (
            "generalised " * (not design.likelihood.linear)
            + "linear "
            + "mixed " * bool(regression.groupings)
            + "model tree"
        )
    source = "Fokkema et al. 2018" if regression.groupings else "Zeileis, Hothorn and Hornik 2008"
    outcomes = [describe_expression(response, names) for response in regression.formula.responses]
    if family and len(outcomes) == 2:
        outcomes = [f"the numbers of successes ({outcomes[0]})", f"failures ({outcomes[1]})"]
    outcome = join_words(outcomes)
    response = regression.responses[0].variable
    if response.categorical and not response.boolean and not regression.is_ordinal:
        outcome += f" = {names.get_value(response, len(response.levels) - 1)}"
    sentences = [f"We fitted a {kind} ({source}) for {outcome} {_SOFTWARE}."]
    if family and not design.likelihood.linear:
        sentences.append(f"The family was {family.name.replace('_', ' ')}, with the {family.link} link.")
    sentences += _describe_model_terms(tree, names)
    sentences.append(_describe_candidates(tree, names))
    options = design.options
    tested = "parameter instability" if design.parm is None else "the instability of selected coefficients"
    sentences.append(_describe_test(f"a score test of {tested}", options.alpha, options.bonferroni))
    sentences += _describe_weights(tree, names)
    sentences.append(
        _describe_limits(tree, float(tree._nodes.node_statistics["minsize"][0]), options.maxdepth)
    )
    if design.imputation_count > 1:
        sentences.append(
            f"Tests were pooled over {design.imputation_count} imputations, cuts were chosen on their "
            "stack, and estimates were combined by Rubin's rules."
        )
    if options.prune:
        sentences.append(f"The tree was pruned by the {options.prune.upper()}.")
    return sentences


def _describe_model_terms(tree: ModelTree, names: DisplayNames) -> list[str]:
    design = tree._model.design
    regression = design.regression
    local_terms = {regression.x[index].term for index in design.local}
    labels = {
        term: " by ".join(describe_expression(part, names) for part in term)
        for term in regression.formula.fixed
    }
    slopes = [label for term, label in labels.items() if term and term in local_terms]
    parts = ["intercept"] * (() in local_terms) + [
        f"effect{'s' * (len(slopes) > 1)} of {join_words(slopes)}"
    ] * bool(slopes)
    sentences = [f"Each subgroup had its own {join_words(parts)}."]
    if shared := [label for term, label in labels.items() if term and term not in local_terms]:
        sentences.append(f"All subgroups shared the effect{'s' * (len(shared) > 1)} of {join_words(shared)}.")
    if offsets := [describe_expression(term, names) for term in regression.offset_terms]:
        sentences.append(f"The offset was {' + '.join(offsets)}.")
    for grouping in regression.groupings:
        terms = dict.fromkeys(term for block in grouping.blocks for term in block.terms)
        effects = [
            "slopes of " + " by ".join(describe_expression(p, names) for p in term) if term else "intercepts"
            for term in terms
        ]
        group = " by ".join(describe_expression(part, names) for part in grouping.group)
        sentences.append(f"The model had random {join_words(effects)} for {group}.")
    if design.options.cluster:
        sentences.append(f"Tests allowed for clustering by {names.get_name(design.options.cluster)}.")
    return sentences


def _describe_variables(tree: Tree, variables: Iterable[str], names: DisplayNames) -> list[str]:
    """Return the label of each of the `variables`, which are columns or computed terms of the formula."""
    terms = tree._model.design.formula.terms  # pyrefly: ignore[missing-attribute]
    labels = {str(term): describe_expression(term, names) for term in terms}
    return [labels.get(name) or names.get_name(name) for name in variables]


def _describe_candidates(tree: Tree, names: DisplayNames) -> str:
    variables = _describe_variables(tree, [variable.name for variable in tree._model.predictors], names)
    verb = "variables were" if len(variables) > 1 else "variable was"
    return f"The candidate partitioning {verb} {join_words(variables)}."


def _describe_test(test: str, alpha: float, is_adjusted: bool) -> str:
    adjustment = "after" if is_adjusted else "without"
    return (
        f"A node was split if {test} was significant at the {alpha:g} level, {adjustment} adjustment for "
        "the number of variables."
    )


def _describe_weights(tree: Tree, names: DisplayNames) -> list[str]:
    if weights := get_case_weights(tree):
        return [f"Rows had the case weights {names.get_name(weights)}."]
    if isinstance(tree, ModelTree) and (weights := tree._model.design.options.weights):
        meaning = "precision weights" if tree._model.design.likelihood.linear else "numbers of trials"
        return [f"The {meaning} were given by {names.get_name(weights)}."]
    return []


def describe_size(tree: Tree, size: float, qualifier: str = "") -> str:
    """Return "20 rows", or "a total weight of 20" if `tree` has case weights. `qualifier` precedes `size`."""
    if get_case_weights(tree):
        return f"a total weight of {qualifier}{format_count(size)}"
    return qualifier + format_quantity(size, "row")


def _describe_limits(tree: Tree, min_size: float, maxdepth: float) -> str:
    depth = (
        f", and was defined by at most {format_quantity(maxdepth, 'split')}" if maxdepth < math.inf else ""
    )
    return f"Each subgroup had {describe_size(tree, min_size, 'at least ')}{depth}."
