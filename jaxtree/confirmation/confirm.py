"""The `confirm` and `prune_unconfirmed` functions."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from jaxtree.conditional.model import ConditionalModel
from jaxtree.confirmation.analysis import OutcomeAnalysis
from jaxtree.confirmation.clusters import FEW_CLUSTERS
from jaxtree.confirmation.comparisons import Table
from jaxtree.confirmation.model_trees import ModelTreeAnalysis, resolve_model_options
from jaxtree.confirmation.options import ConfirmationOptions, OutcomeTypes
from jaxtree.confirmation.results import Confirmation, Confirmations
from jaxtree.confirmation.sample import (
    CompletedData,
    ConfirmationSample,
    match_trees,
    read_sample,
    to_imputations,
)
from jaxtree.confirmation.tables import ConfirmationTables
from jaxtree.data.imputations import Imputations
from jaxtree.data.number_format import format_quantity
from jaxtree.data.statuses import OK, ErrorMasks, Statuses, get_error_masks
from jaxtree.data.user_warnings import warn_user
from jaxtree.model_based.model import NodeModels
from jaxtree.ops.segments import group_consecutive
from jaxtree.runtime.execution import create_execution, get_host_devices
from jaxtree.runtime.jobs import run_jobs
from jaxtree.runtime.progress import Progress
from jaxtree.runtime.settings import get_settings
from jaxtree.stats.multiplicity import adjust_p_values
from jaxtree.tree.fits import TreeFits
from jaxtree.tree.nodes import Nodes
from jaxtree.tree.redaction import redact_unused_levels
from jaxtree.tree.tree import Tree

MAX_TABLE = 100_000_000
_CHUNK_VALUES = 1 << 20
_SMALL_STRATA = 10


def confirm(
    tree: Tree | TreeFits,
    data: CompletedData,
    *,
    cluster: str | None = None,
    fixed: str | None = None,
    within: bool = False,
    outcome_type: OutcomeTypes = "auto",
    adjust: str = "holm",
    min_node: int = 5,
    alpha: float = 0.05,
    level: float = 0.95,
    small_sample: bool | None = None,
    like_r: bool = False,
) -> Confirmation | Confirmations:
    """Test a tree's subgroups on rows that took no part in growing it.

    Each completed data set is sent down the tree. The outcome is regressed on the leaf, and within each
    inner node on its side, and the results are pooled by Rubin's rules. For a model-based or GLMM tree,
    a split is tested by the difference between its children in the coefficients that the tree tested.

    Args:
        tree: A conditional inference, model-based or GLMM tree, or the fits of a `Batch`.
        data: `Imputations`, a list of completed frames, or a complete frame or `Batch`.
        cluster: The name of a column of clusters. Variances are then cluster-robust. The default for a
            model-based or GLMM tree is the tree's own.
        fixed: The name of a column whose levels each get an intercept.
        within: With `cluster`, also test each split with cluster fixed effects and in each cluster alone.
            A split is then confirmed only if it holds within clusters.
        outcome_type: "numeric" (linear), "binary" (logistic), "ordinal" (proportional odds) or "nominal"
            (multinomial); a dict or list for several outcomes. "auto" follows the column's type.
        adjust: "holm", "bonferroni", "hochberg", "bh", "by" or "none", over all splits and outcomes.
        min_node: A leaf or side with fewer rows in some imputation is reported but not tested.
        alpha: A split is confirmed if its adjusted p-value is below this.
        level: The confidence level of the intervals.
        small_sample: Whether cluster-robust tests use CR2 variances with matched degrees of freedom, in
            place of HC1 with clusters - 1. By default they do where under 20 clusters effectively count.
        like_r: Assume one variance in all groups, as R's `lm` and `polr` do. By default each group has its
            own, as in Welch's test.

    Returns:
        A `Confirmation`, or for a `Batch` the `Confirmations` of its datasets.

    Example:
        >>> halves = jt.split_holdout(jt.datasets.airquality().dropna())
        >>> tree = jt.ctree("Ozone ~ Temp + Wind", halves.discover)
        >>> splits = jt.confirm(tree, halves.confirm).splits
    """
    options = ConfirmationOptions(
        cluster, fixed, within, outcome_type, adjust, alpha, level, min_node, small_sample, like_r
    )
    return run_confirmation(tree, data, options, {})


def run_confirmation(
    tree: Tree | TreeFits, data: CompletedData, options: ConfirmationOptions, error_masks: ErrorMasks
) -> Confirmation | Confirmations:
    """`error_masks` marks datasets that failed at an earlier stage."""
    model = tree._model if isinstance(tree, Tree | TreeFits) else None
    if not isinstance(model, ConditionalModel | NodeModels):
        raise TypeError(
            "confirm takes the result of ctree, ctree_stacked, lmtree, glmtree, lmertree or glmertree first, "
            f"not {type(tree).__name__}"
        )
    imputations = to_imputations(data)
    nodes, tree_errors = match_trees(tree, imputations)
    statuses = Statuses(len(imputations.lengths))
    for masks in (error_masks, tree_errors, get_error_masks(imputations.status)):
        statuses.record_errors(masks)
    statuses.record_error(imputations.lengths == 0, "the confirmation data has no rows")
    if isinstance(model, NodeModels):
        options = resolve_model_options(options, model.design)
        analysis = ModelTreeAnalysis(nodes, model, imputations, options, statuses)
        tables = analysis.compute_tables()
        outcomes = [analysis.outcome]
        status = statuses.messages
        messages = list(analysis.list_warnings())
    else:
        sample = read_sample(nodes, model, imputations, options, statuses)
        status = _apply_size_limit(sample)
        sample = sample._replace(status=status)
        tables = _compute_tables(sample, options)
        outcomes = sample.outcomes
        messages = list(_list_warnings(sample, imputations, options))
    if imputations.cluster is not None and options.cluster is None and options.fixed is None:
        messages.append(
            f"the imputations allow for the clusters in {imputations.cluster!r}, but these tests take the "
            f"rows as independent; give cluster={imputations.cluster!r}"
        )
    _add_decisions(tables["splits"], nodes, options)
    summary = ConfirmationTables(nodes, model.predictors, outcomes, options, imputations.m, tables)
    confirmations = Confirmations(summary, status)
    result = confirmations if imputations.batched else confirmations._get_only_fit()
    for message in messages:
        warn_user(message)
    return result


def prune_unconfirmed[Trees: Tree | TreeFits](
    tree: Trees, confirmation: Confirmation | Confirmations
) -> Trees:
    """Remove the splits that a confirmation does not support.

    A split stays if it was confirmed for some outcome, or if a split below it was. Nodes are numbered
    afresh, and still predict from the discovery data.

    Args:
        tree: A tree, or the fits of a `Batch`.
        confirmation: The result of `confirm` for it.

    Returns:
        A tree, or fits, of the same class as `tree`.

    Example:
        >>> halves = jt.split_holdout(jt.datasets.airquality().dropna())
        >>> tree = jt.ctree("Ozone ~ Temp + Wind", halves.discover)
        >>> pruned = jt.prune_unconfirmed(tree, jt.confirm(tree, halves.confirm))
    """
    expected = Confirmations if isinstance(tree, TreeFits) else Confirmation
    if not isinstance(tree, Tree | TreeFits) or not isinstance(confirmation, expected):
        raise TypeError(
            "prune_unconfirmed takes a tree and its Confirmation, or the fits of a batch and their "
            f"Confirmations, not {type(tree).__name__} and {type(confirmation).__name__}"
        )
    summary = confirmation._summary
    nodes = tree._nodes
    tree_splits = jax.tree.leaves(nodes.splits)
    tested = jax.tree.leaves(summary.nodes.splits)
    has_same_splits = len(tree_splits) == len(tested) and all(
        map(partial(np.array_equal, equal_nan=True), tree_splits, tested)
    )
    # A saved result keeps the levels of only those variables that it splits on.
    tree_variables, tested_variables = (
        redact_unused_levels(v, nodes) for v in (tree._model.predictors, summary.predictors)
    )
    if tree_variables != tested_variables or not has_same_splits:
        raise ValueError("the confirmation is of another tree")
    to_leaf = nodes.mark_unsupported(summary.find_confirmed_nodes())
    if isinstance(tree, Tree):
        if not (to_leaf & (nodes.size > 1)).any():
            return tree
        return tree.prune((np.flatnonzero(to_leaf) + 1).tolist())
    assert isinstance(confirmation, Confirmations)
    return tree._replace_nodes(nodes.collapse(to_leaf), confirmation._status)


def _count_table_cells(sample: ConfirmationSample) -> np.ndarray:
    width = max(outcome.width for outcome in sample.outcomes)
    return sample.nodes.size[sample.nodes.get_roots()] * sample.units.counts * (sample.m * width)


def _apply_size_limit(sample: ConfirmationSample) -> np.ndarray:
    message = (
        f"nodes x imputations x clusters x outcome levels is over the limit of {MAX_TABLE:,}; "
        "prune the tree or use fewer imputations"
    )
    return np.where((sample.status == OK) & (_count_table_cells(sample) > MAX_TABLE), message, sample.status)


def _list_warnings(
    sample: ConfirmationSample, imputations: Imputations, options: ConfirmationOptions
) -> Iterator[str]:
    units = sample.units
    is_ok = sample.status == OK
    if weights := sample.model.design.training_data.weights:
        yield f"the tree used the weights {weights.variable.name!r}, but confirm counts each row once"
    if incomplete := _find_incomplete_columns(sample, imputations):
        yield (
            f"the confirmation data has missing values in {', '.join(map(repr, incomplete))}; "
            "rows without an outcome are left out and the others go where the tree predicts them, so "
            "consider impute"
        )
    if units.cluster is not None and not options.within:
        min_count = units.count_distinct(units.cluster)[is_ok].min(initial=FEW_CLUSTERS)
        if min_count < FEW_CLUSTERS:
            yield (
                f"the confirmation data has only {format_quantity(min_count, 'cluster')} in column "
                f"{options.cluster!r}; cluster-robust tests are weak with under {FEW_CLUSTERS}, so consider "
                "within=True"
            )
    strata = units.cluster if options.within else units.stratum
    has_categorical_outcome = any(outcome.levels for outcome in sample.outcomes)
    if (
        strata is not None
        and has_categorical_outcome
        and (sample.lengths < _SMALL_STRATA * units.count_distinct(strata))[is_ok].any()
    ):
        yield (
            f"the levels of column {options.fixed or options.cluster!r} have under {_SMALL_STRATA} rows on "
            "average; as fixed effects they inflate log odds ratios, so use cluster= alone"
        )


def _find_incomplete_columns(sample: ConfirmationSample, imputations: Imputations) -> list[str]:
    """The outcomes and split variables that have missing values in some usable dataset."""
    split_on = np.unique(sample.nodes.splits.variable[sample.nodes.size > 1])
    names = [*(o.name for o in sample.outcomes), *(sample.model.predictors[j].name for j in split_on)]
    sources = {str(term): term.names() for term in sample.model.design.formula.terms}
    names = list(dict.fromkeys(source for name in names for source in sources.get(name, [name])))
    usable = (sample.status == OK).repeat(sample.lengths)
    return [name for name in names if np.isnan(np.asarray(imputations.column(name).values)[0, usable]).any()]


def _compute_tables(sample: ConfirmationSample, options: ConfirmationOptions) -> dict[str, Table]:
    """Each table for all datasets and outcomes, in the order of the nodes."""
    execution = create_execution(get_host_devices()[:1], get_settings().memory_budget)
    is_ok = sample.status == OK
    rows = sample.m * sample.lengths
    # A chunk is padded to its most units, and a failed dataset must not widen its neighbours.
    sample = sample._replace(units=sample.units._replace(counts=np.where(is_ok, sample.units.counts, 1)))
    widest_units = sample.units._replace(counts=sample.units.counts.max())
    costs = rows + _count_table_cells(sample._replace(units=widest_units))
    chunks = group_consecutive(costs, min(_CHUNK_VALUES, execution.memory_budget // 256))
    progress = Progress(int(rows.sum()) * len(sample.outcomes))

    def analyse(job: tuple[slice, int]) -> dict[str, Table]:
        datasets, outcome = job
        # Empty nodes and lone clusters divide by zero on their way to being reported as untested.
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            tables = OutcomeAnalysis(sample, datasets, outcome, options).compute_tables()
        progress.advance(int(rows[datasets].sum()))
        return {
            name: table | {"outcome": np.full(len(table["node"]), outcome)} for name, table in tables.items()
        }

    jobs = [(datasets, outcome) for datasets in chunks for outcome in range(len(sample.outcomes))]
    parts = run_jobs(analyse, jobs, execution, progress)
    tables = {}
    for name, first in parts[0].items():
        table = {column: np.concatenate([part[name][column] for part in parts]) for column in first}
        order = table["node"].argsort(kind="stable")
        tables[name] = {column: values[order] for column, values in table.items()}
    return tables


def _add_decisions(splits: Table, nodes: Nodes, options: ConfirmationOptions) -> None:
    """Add the adjusted p-values and the decisions. A tree's splits and outcomes are one family of tests."""
    dataset = nodes.get_tree_indices()[splits["node"]]
    splits["p_adj"] = adjust_p_values(splits["p"], dataset, options.adjust)
    is_significant = splits["p_adj"] < options.alpha
    splits["confirmed"] = is_significant
    if options.within:
        splits["p_adj_within"] = adjust_p_values(splits["p_within"], dataset, options.adjust)
        holds_within = is_significant & (splits["p_adj_within"] < options.alpha)
        splits["confirmed"] = holds_within
        splits["verdict"] = np.select(
            [holds_within, is_significant],
            ["confirmed within clusters", "between-cluster difference"],
            "not confirmed",
        )
        is_reversed = (splits["contrast"] * np.sign(splits["contrast_within"]) < 0) & ~(
            abs(splits["level"] - splits["level_within"]) > 0
        )
        splits["note_within"][holds_within & is_reversed] = "the sign is reversed within clusters"
