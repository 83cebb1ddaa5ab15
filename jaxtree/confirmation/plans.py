"""The discovery stage of `discover_confirm`: which tree a formula asks for, and which columns it reads."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxtree.conditional.options import CTreeOptions
from jaxtree.conditional.pooled import fit_pooled
from jaxtree.conditional.stack import check_options
from jaxtree.conditional.stacked import fit_stacked
from jaxtree.confirmation.held_out_design import check_confirmable_family
from jaxtree.confirmation.model_trees import check_model_options
from jaxtree.confirmation.options import ConfirmationOptions
from jaxtree.confirmation.outcomes import check_levels, get_requested_types
from jaxtree.data.arguments import check_choice
from jaxtree.data.batch import Datasets, read_grouping_column
from jaxtree.data.imputations import Imputations
from jaxtree.formula.terms import ModelFormula, parse_model
from jaxtree.formula.tree_formula import parse_formula
from jaxtree.mixed_trees.fitters import glmertree, lmertree
from jaxtree.model_based.fitters import glmtree, lmtree
from jaxtree.model_based.formula import parse_tree_formula
from jaxtree.tree.fits import TreeFits
from jaxtree.tree.tree import Tree

type TreeArguments = Mapping[str, object]  # by the name of the fitter's parameter; None for its default


class DiscoveryPlan(NamedTuple):
    columns: list[str]  # those that the imputation models use
    grouping_columns: list[str]
    cluster: str | None  # of the division and the confirmation
    imputation_cluster: str | None
    discovery: str  # "stacked" or "pooled"
    tree_options: CTreeOptions | None  # a model-based tree holds its own
    grow: Callable[[Imputations], Tree | TreeFits]


def plan_conditional_tree(
    formula: str,
    data: Datasets,
    auxiliary: Sequence[str],
    discovery: str | None,
    arguments: TreeArguments,
    options: ConfirmationOptions,
) -> DiscoveryPlan:
    discovery = check_choice("discovery", discovery or "stacked", ("stacked", "pooled"))
    _reject_arguments(
        arguments, ("family", "link", "parm", "minsize"), "a formula with bars, as in 'y ~ arm | z'"
    )
    given: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    tree_options = CTreeOptions(**given)
    check_options(tree_options)
    cluster = options.cluster
    groups = [] if cluster is None else [cluster]
    resolved = parse_formula(formula, data.columns, [*auxiliary, *groups])
    columns = list(dict.fromkeys([*resolved.source_names, *auxiliary]))
    _check_not_modelled(cluster, columns)
    types = get_requested_types(options.outcome_type, resolved.responses)
    for name, outcome_type in zip(resolved.responses, types, strict=True):
        if outcome_type != "numeric" and name in data.columns:  # before the long work of imputing
            check_levels(data.column(name).variable)
    center_by = cluster if options.within else None

    def grow(imputations: Imputations) -> Tree | TreeFits:
        if discovery == "pooled":
            return fit_pooled(str(resolved), imputations, tree_options, None, center_by, cluster)
        return fit_stacked(str(resolved), imputations, tree_options, None, center_by)

    return DiscoveryPlan(columns, groups, cluster, cluster, discovery, tree_options, grow)


def plan_model_tree(
    formula: str,
    is_mixed: bool,
    data: Datasets,
    auxiliary: Sequence[str],
    discovery: str | None,
    arguments: TreeArguments,
    options: ConfirmationOptions,
) -> DiscoveryPlan:
    discovery = check_choice("discovery", discovery or "pooled", ("pooled",))
    _reject_arguments(
        arguments, ("minsplit", "minbucket", "minprob", "splitstat"), "a formula without bars; use minsize="
    )
    check_model_options(options)
    reserved = [*auxiliary, *filter(None, [options.cluster])]
    parsed = parse_tree_formula(formula, data.columns, reserved, is_mixed)
    model = parse_model(parsed.whole_model, data.columns, [*reserved, *parsed.variables])
    computed = {str(term): list(term.names()) for term in parsed.terms}
    names = [name for part in (*model.responses, *model.predictors, *model.offsets) for name in part.names()]
    names += [name for variable in parsed.variables for name in computed.get(variable, [variable])]
    groups = _list_grouping_columns(model, data)
    if is_mixed and not groups and options.cluster is None:
        raise ValueError(
            "no one column of the formula identifies its clusters; add one, and give it as cluster="
        )
    cluster = options.cluster or next(iter(groups), None)
    imputation_cluster = groups[-1] if groups else cluster
    columns = list(dict.fromkeys([*names, *auxiliary]))
    _check_not_modelled(imputation_cluster, columns)

    keywords: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    testtype = check_choice("testtype", keywords.pop("testtype", "bonferroni"), ("bonferroni", "univariate"))
    keywords |= {"bonferroni": testtype == "bonferroni", "cluster": None if cluster in groups else cluster}
    family = keywords.get("family", "gaussian")
    check_confirmable_family(family, keywords.get("link"))  # before the long work of imputing
    if family == "gaussian":
        fitter = lmertree if is_mixed else lmtree
        keywords = {name: value for name, value in keywords.items() if name not in ("family", "link")}
    else:
        fitter = glmertree if is_mixed else glmtree
    grouping_columns = [*(name for group in model.groups for name in group.names()), *filter(None, [cluster])]
    grow = partial(fitter, parsed.text, **keywords)
    return DiscoveryPlan(columns, grouping_columns, cluster, imputation_cluster, discovery, None, grow)


def _list_grouping_columns(model: ModelFormula, data: Datasets) -> list[str]:
    """The columns that each identify the clusters of a random term, from the coarsest to the finest."""
    cluster_counts = {}
    for term in model.random:
        names = [name for part in term.group for name in part.names()]
        codes = np.nan_to_num([read_grouping_column(data, "cluster", name).values for name in names], nan=-1)
        count = np.unique(codes, axis=1).shape[1] if len(names) > 1 else len(np.unique(codes))
        cluster_counts |= {
            name: count for name, values in zip(names, codes, strict=True) if len(np.unique(values)) == count
        }
    return sorted(cluster_counts, key=cluster_counts.__getitem__)


def _reject_arguments(arguments: TreeArguments, names: Sequence[str], requirement: str) -> None:
    for name in names:
        if arguments[name] is not None:
            raise ValueError(f"{name}={arguments[name]!r} needs {requirement}")


def _check_not_modelled(cluster: str | None, columns: Sequence[str]) -> None:
    if cluster in columns:
        raise ValueError(f"column {cluster!r} is the cluster, so it cannot also be a predictor or auxiliary")
