"""The asymptotic tests of every predictor in every node, and the summary of its responses."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtree.conditional.kernels.approximation import (
    MAX_EXCESS_SIZE,
    TailErrors,
    correct_statistics,
    estimate_tail_errors,
)
from jaxtree.conditional.kernels.arrays import ConditionalArrays, ConditionalStatistics
from jaxtree.conditional.kernels.association import (
    CategorySums,
    PredictorSums,
    ResponseSummary,
    ScalarSums,
    SumOptions,
    sum_predictors,
)
from jaxtree.conditional.kernels.clusters import sum_within_clusters
from jaxtree.conditional.kernels.maximum import compute_maximum_log_tails, count_points
from jaxtree.conditional.kernels.sample import Layout, Sample
from jaxtree.conditional.kernels.selection import (
    VariableScores,
    score_log_p_values,
    score_statistics,
    select_variables,
)
from jaxtree.ops.indexing import arange, gather
from jaxtree.ops.loops import map_selected
from jaxtree.ops.ragged import Tiling
from jaxtree.ops.segments import round_near_integers
from jaxtree.runtime.compilation import stage
from jaxtree.stats.log_tails import compute_chi2_log_tail
from jaxtree.stats.p_values import find_first_best
from jaxtree.tree.builder import Frontier
from jaxtree.tree.partition import Runs

MAX_CASES = 10_000_000  # in a permutation test
ZERO_STATISTIC = 1e-20  # smaller ones are rounding error, and must not rank variables
_MAX_DECISIVE_EXCESS_SIZE = 4.0  # up to it, a p-value in the checked tail is significant despite its error
_MAX_REPORTED_EXCESS_SIZE = 10.0  # above it, even p-values that decide nothing are replaced


class NodeTestConfig(NamedTuple):
    """The static options of the tests."""

    layout: Layout
    tiling: Tiling
    testtype: str
    is_maximum: bool
    uses_float32: bool = False
    checks_approximation: bool = False  # whether to mark the nodes that need permutation p-values
    always_permutes: bool = False
    splittest: bool = False

    @property
    def sum_options(self) -> SumOptions:
        return SumOptions(self.is_maximum, True, self.checks_approximation, self.uses_float32)

    @property
    def integrates(self) -> bool:
        """Whether p-values come from the multivariate normal distribution."""
        return self.is_maximum and not self.always_permutes and self.testtype != "teststatistic"


class NodeTests(NamedTuple):
    """Arrays (nodes, tests), which are NaN where there is no test."""

    statistic: Array  # squared, if a maximum
    df: Array
    log_p: Array

    @staticmethod
    def from_statistics(statistic: Array, df: Array, is_tested: Array, has_one_df: bool) -> "NodeTests":
        """With chi-square p-values: on 1 degree of freedom if `has_one_df`, else on `df`."""
        is_tested &= df > 0
        statistic = jnp.where(is_tested & (statistic >= ZERO_STATISTIC), statistic, 0)
        log_p = compute_chi2_log_tail(statistic, None if has_one_df else df)
        return NodeTests(*(jnp.where(is_tested, array, np.nan) for array in (statistic, df, log_p)))


def summarise_responses(layout: Layout, summary: ResponseSummary) -> ConditionalStatistics:
    moments = summary.moments
    weight = moments.weight if layout.weight_column is None else round_near_integers(moments.weight)
    influence_means = jnp.where(weight > 0, (moments.origin + moments.mean)[:, 0], np.nan)
    influence_squares = jnp.diagonal(moments.squares[:, 0], axis1=1, axis2=2)
    means = []
    squares = []
    for (_, columns), class_weights in zip(
        layout.influence.list_columns(), summary.class_weights, strict=True
    ):
        if class_weights is None:
            means.append(influence_means[:, columns])
            squares.append(influence_squares[:, columns])
        else:
            means.append(class_weights / class_weights.sum(1, keepdims=True))
            squares.append(class_weights * (1 - means[-1]))
    # With one column and no missing value, every statistic scales the influence in the same way.
    is_reusable = layout.influence.width == 1 and not layout.has_missing
    return ConditionalStatistics(
        weight[:, 0],
        jnp.concatenate(means, 1),
        jnp.concatenate(squares, 1),
        moments=jax.tree.map(lambda array: array[:, 0], moments) if is_reusable else None,
        missing_weight=summary.missing_weight,
    )


def mark_testable(data: ConditionalArrays, frontier: Frontier, weight: Array) -> Array:
    """(nodes, 1)."""
    return ((weight >= data.thresholds.minsplit) & (frontier.depth < data.thresholds.maxdepth))[:, None]


def _integrate_tails(
    tiling: Tiling, tests: NodeTests, level_weights: Array | None, squares: Array
) -> NodeTests:
    """Replace the p-values of maxima over several entries. `squares` may have one variable for all."""
    variable_count = tests.df.shape[1]
    entry_count = squares.shape[-1] * (1 if level_weights is None else level_weights.shape[-1])
    if entry_count == 1:
        return tests

    def integrate(items: Array, _: Array) -> Array:
        nodes, variables = jnp.divmod(items, variable_count)
        weights = None if level_weights is None else level_weights[nodes, variables]
        item_squares = squares[nodes, variables % squares.shape[1]]
        return compute_maximum_log_tails(tests.statistic[nodes, variables], weights, item_squares)

    batch_size = 1 if tiling.is_cpu else tiling.get_batch_size(entry_count * count_points(entry_count))
    log_p = map_selected(tests.df.ravel() > 1, batch_size, integrate, tests.log_p.ravel())
    return tests._replace(log_p=log_p.reshape(tests.df.shape))


def _test_group(config: NodeTestConfig, sums: ScalarSums | CategorySums, is_tested: Array) -> NodeTests:
    is_scalar = isinstance(sums, ScalarSums)
    has_one_df = config.is_maximum or (is_scalar and config.layout.influence.width == 1)
    tests = NodeTests.from_statistics(
        sums.compute_statistic(config.is_maximum), sums.df, is_tested, has_one_df
    )
    if config.splittest:
        return tests._replace(df=jnp.where(tests.df > 0, sums.response.rank, np.nan))
    if not config.integrates:
        return tests
    return _integrate_tails(config.tiling, tests, None if is_scalar else sums.weights, sums.response.squares)


def _test_group_within_clusters(
    config: NodeTestConfig, sample: Sample, runs: Runs, columns: slice, level_count: int, is_tested: Array
) -> NodeTests:
    """The scalars of a node are tested together, and factors one by one, as their covariances are large."""
    node_count, variable_count = is_tested.shape
    step = 1 if level_count else variable_count
    steps_per_node = variable_count // step
    is_item_tested = is_tested.reshape(-1, step)
    entry_count = max(level_count, 1) * sample.layout.influence.width

    def test_items(items: Array, is_valid: Array) -> NodeTests:
        nodes, first_variables = jnp.divmod(items, steps_per_node)
        item_columns = columns.start + first_variables[:, None] + arange(step)[None]
        moments = sum_within_clusters(
            sample.take(nodes, is_valid), runs.take(nodes), item_columns, level_count
        )
        statistic, rank = moments.compute_statistic(config.is_maximum)
        has_one_df = config.is_maximum or entry_count == 1
        tests = NodeTests.from_statistics(statistic, rank, gather(is_item_tested, items), has_one_df)
        return (
            _integrate_tails(config.tiling, tests, None, moments.covariance) if config.integrates else tests
        )

    untested = NodeTests(*[jnp.full(is_item_tested.shape, np.nan)] * 3)
    batch_size = config.tiling.get_batch_size(32 * step * entry_count**2)
    tests = map_selected(is_item_tested.any(1), batch_size, test_items, untested)
    return NodeTests(*(array.reshape(node_count, variable_count) for array in tests))


def run_tests(
    config: NodeTestConfig, sample: Sample, runs: Runs | None, sums: PredictorSums, is_tested: Array
) -> NodeTests:
    """Test the predictors that `is_tested` (nodes, predictors or 1) marks."""
    predictors = config.layout.predictors
    is_tested = jnp.broadcast_to(is_tested, (sample.segment_count, predictors.column_count))
    parts = []
    for (columns, level_count), group in zip(predictors.list_groups(), sums.groups, strict=True):
        if runs is None:
            parts.append(_test_group(config, group, is_tested[:, columns]))
        else:
            is_group_tested = is_tested[:, columns] & (group.df > 0)
            parts.append(
                _test_group_within_clusters(config, sample, runs, columns, level_count, is_group_tested)
            )
    return NodeTests(*map(partial(jnp.concatenate, axis=1), zip(*parts, strict=True)))


def score_tests(
    config: NodeTestConfig, data: ConditionalArrays, tests: NodeTests, variables: Array
) -> VariableScores:
    if config.testtype == "teststatistic":
        statistic = jnp.sqrt(tests.statistic) if config.is_maximum else tests.statistic
        return score_statistics(statistic, data.thresholds.mincriterion, variables)
    return score_log_p_values(tests.log_p, data.thresholds.alpha, config.testtype == "bonferroni", variables)


def _correct_tails(
    config: NodeTestConfig, tests: NodeTests, errors: TailErrors, is_corrected: Array
) -> NodeTests:
    """A maximum's p-value changes by the same factor as that of its largest entry."""
    corrected = correct_statistics(
        tests.statistic, 1.0 if config.is_maximum else tests.df, errors.squared_skewness
    )
    if config.is_maximum:
        log_p = tests.log_p + compute_chi2_log_tail(corrected) - compute_chi2_log_tail(tests.statistic)
    else:
        log_p = compute_chi2_log_tail(corrected, tests.df)
    return tests._replace(log_p=jnp.where(is_corrected, jnp.minimum(log_p, 0), tests.log_p))


def check_approximation(
    data: ConditionalArrays, excess: Array, evidence: VariableScores
) -> tuple[Array, Array]:
    """Which nodes need better p-values, and which variables may be split on without them.

    Those could not change the decision of a node whose best test is both accurate and significant, and a node
    that has no significant test keeps p-values that are only moderately inaccurate.
    """
    is_tested = evidence.score >= 0
    excess = jnp.where(is_tested, excess, 0)
    limit = jnp.where(
        evidence.is_significant.any(1, keepdims=True), MAX_EXCESS_SIZE, _MAX_REPORTED_EXCESS_SIZE
    )
    fails = (excess - limit * is_tested).sum(1) > 0
    is_in_checked_tail = evidence.score > -jnp.log(data.thresholds.checked_tail)
    is_accurate = excess <= jnp.where(is_in_checked_tail, _MAX_DECISIVE_EXCESS_SIZE, MAX_EXCESS_SIZE)
    is_best = evidence.variables == find_first_best(evidence.score, evidence.variables)[:, None]
    is_inaccurate = fails & ~(is_best & is_accurate & evidence.is_significant).any(1)
    return is_inaccurate, ~fails[:, None] | (is_accurate & ~is_inaccurate[:, None])


@stage
def compute_node_tests(
    config: NodeTestConfig,
    data: ConditionalArrays,
    frontier: Frontier,
    runs: Runs | None,
    is_drawn: Array | None,
) -> ConditionalStatistics:
    """Summarise and test the nodes. One that needs permutations gets no candidates until it has had them.

    `is_drawn` (nodes, predictors) limits the tests to some columns.
    """
    layout = config.layout
    sample = Sample(data.matrix, frontier.partition, layout, config.tiling)
    sums = sum_predictors(
        sample, layout.predictors, config.sum_options, parent_columns=frontier.parent_variable
    )
    statistics = summarise_responses(layout, sums.summary)
    is_tested = mark_testable(data, frontier, statistics.weight)
    tests = run_tests(config, sample, runs, sums, is_tested if is_drawn is None else is_tested & is_drawn)
    evidence = score_tests(config, data, tests, data.variable_of_column[None])
    is_permuted = None
    is_corrected = None
    is_usable: Array | bool = not config.always_permutes
    if config.always_permutes:
        is_permuted = (tests.df > 0).any(1)
    elif config.checks_approximation:
        errors = estimate_tail_errors(layout.influence, sums, data.thresholds.normal_quantile)
        is_inaccurate, is_usable = check_approximation(data, errors.excess_size, evidence)
        is_permuted = is_inaccurate & (statistics.weight <= MAX_CASES)
        if sums.summary.fractional_weight is not None:
            is_permuted &= sums.summary.fractional_weight == 0  # permutations treat weights as repeated rows
            is_node_corrected = (is_inaccurate & ~is_permuted)[:, None]
            is_corrected = is_node_corrected & (errors.excess_size > MAX_EXCESS_SIZE) & (tests.df > 0)
            tests = _correct_tails(config, tests, errors, is_corrected)
            evidence = score_tests(config, data, tests, data.variable_of_column[None])
        is_usable |= (is_inaccurate & ~is_permuted)[:, None]
    statistics = statistics._replace(
        statistic=tests.statistic,
        df=tests.df,
        log_p=tests.log_p if config.integrates or is_corrected is not None else None,
        is_permuted=is_permuted,
        is_corrected=is_corrected,
    )
    return select_variables(data, statistics, evidence, is_usable)
