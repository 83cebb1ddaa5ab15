"""Model-based partitioning as a splitter for the builder: fit, test for instability, cut."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtree.model_based.instability import NodeTests, TestInputs, test_variables
from jaxtree.model_based.kernels.arrays import ModelConfig, ModelData
from jaxtree.model_based.kernels.contrasts import Clustering
from jaxtree.model_based.kernels.criteria import SearchInputs, compute_marginal_scores
from jaxtree.model_based.kernels.host import select_nodes
from jaxtree.model_based.kernels.lanes import spread_over_lanes
from jaxtree.model_based.kernels.node_fits import Level, NodeFits, fit_nodes
from jaxtree.model_based.kernels.scores import sum_cluster_products
from jaxtree.model_based.kernels.shapes import get_joint_config
from jaxtree.model_based.kernels.variable_levels import measure_between_excess
from jaxtree.model_based.p_values import adjust_log_p
from jaxtree.model_based.sorted_rows import SortedRows, sort_by_variables
from jaxtree.model_based.splitting import CandidateSplits, search_splits
from jaxtree.model_based.surrogates import SurrogateConfig, find_surrogates
from jaxtree.ops.backend import AnyArray, get_namespace
from jaxtree.ops.indexing import gather_cells
from jaxtree.ops.loops import run_if
from jaxtree.ops.ragged import Tiles, reduce_lanes, sum_by_segment
from jaxtree.runtime.batching import pad_rows
from jaxtree.runtime.compilation import stage
from jaxtree.runtime.shapes import grow_capacity
from jaxtree.stats.p_values import find_first_best
from jaxtree.tree.builder import Frontier
from jaxtree.tree.partition import RowPartition, drop_staying_rows
from jaxtree.tree.splits import ABSENT, LEFT, Splits, is_routed

_CASES_PER_COEFFICIENT = 10  # in the default minsize
_MOSTLY_BETWEEN = 0.5  # a GLMM tree cuts a variable with more between clusters by its marginal statistic
_ROW_LEVEL = 0.1  # a variable with no more between the clusters of any grouping is tested in the finest


class ModelState(NamedTuple):
    """Apart from the rows, arrays have an entry for each tree, and then padding."""

    sorted_rows: SortedRows  # by the numeric variables
    min_size: AnyArray  # 0 until the root's fit gives the default
    may_split: AnyArray
    grouping: AnyArray | None  # (trees, variables): the one in which each variable is tested
    between_excess: AnyArray | None  # (trees, variables): its variance between those clusters, beyond chance
    offsets: AnyArray | None  # of each row


class ModelStatistics(NamedTuple):
    fits: NodeFits
    min_size: AnyArray
    cluster_count: AnyArray | None
    cluster_products: AnyArray | None  # of the clusters' summed scores
    tests: NodeTests  # with adjusted p-values
    best_variable: AnyArray
    gain: AnyArray | None = None  # the statistic of the split
    # (nodes, 3): of the rows that stay at the node, the cases, the constant in the log-likelihood, the loss
    staying_sums: AnyArray | None = None

    @property
    def weight(self) -> AnyArray:
        return self.fits.weight


@stage
def _sum_staying_rows(config: ModelConfig, level: Level, nodes: RowPartition, splits: Splits) -> Array:
    def sum_tiles(tiles: Tiles) -> Array:
        rows = nodes.get_rows(tiles)
        read = partial(gather_cells, level.data.matrix, rows)
        values = read(spread_over_lanes(jnp.maximum(splits.variable, 0), tiles.segment))
        is_staying = tiles.is_valid & ~is_routed(values, tiles.segment[:, None], splits, read)
        columns = level.read_rows(tiles.segment, rows, is_staying)
        terms = config.likelihood.loss.compute_terms(
            spread_over_lanes(level.fits.coefficients, tiles.segment), columns
        )
        summands = [
            jnp.where(is_staying, columns.cases * term, 0) for term in (1, columns.constant, terms.loss)
        ]
        return jnp.stack(reduce_lanes(summands), axis=1)

    return sum_by_segment(nodes.count, config.tiling.fit_width(config.coefficient_count), sum_tiles)


def _fit_observed_rows(config: ModelConfig, inputs: SearchInputs) -> Level:
    """Refit each node to the rows that have its variable; keep the node's fit if that does not converge.

    The search gets the loss without a split by one Newton step, which for a nonlinear model is accurate only
    from a fit to the same rows.
    """
    data, offsets, fits = inputs.level
    node_count = len(inputs.variable)
    splits = Splits.none(node_count, 0)._replace(
        variable=inputs.variable, cut=np.full(node_count, np.inf), missing_stays=np.ones(node_count, bool)
    )
    refits = fit_nodes(config, data, offsets, drop_staying_rows(data.matrix, inputs.nodes, splits))
    return Level(data, offsets, select_nodes(refits.is_converged, refits, fits))


@dataclass(frozen=True)
class ModelSplitter:
    config: ModelConfig
    subset_level_count: int  # the width of `Splits.sides`
    grouping_count: int  # that the tests allow for
    sums_clusters: bool  # whether the last grouping gives sandwich estimates, or R's tests
    is_marginal: bool  # whether the offsets hold random effects that were fitted without the next splits
    surrogate_count: int

    def choose_node_capacity(self, node_count: int) -> int:
        capacity = self.config.node_capacity
        return capacity if self.config.tiling.is_cpu else grow_capacity(capacity, node_count)

    def init_state(self, data: ModelData, roots: Frontier) -> ModelState:
        """The roots are packed."""
        capacity = self.choose_node_capacity(len(roots.tree))
        capacity *= -(-len(roots.tree) // capacity)
        order, start, count = roots.partition
        nodes = RowPartition(
            order, pad_rows(np.asarray(start), capacity), pad_rows(np.asarray(count), capacity)
        )
        state = partial(
            ModelState, min_size=np.full(capacity, data.min_size), may_split=np.ones(capacity, bool)
        )
        if not self.grouping_count:
            sorted_rows = sort_by_variables(data.matrix, nodes, data.numeric_columns)
            return state(sorted_rows, grouping=None, between_excess=None, offsets=None)
        sorted_rows = sort_by_variables(data.matrix, nodes, np.arange(len(data.is_nominal), dtype=np.int32))
        all_cells = (data.group_rows(nodes, index) for index in range(self.grouping_count))
        excess = np.array(
            [measure_between_excess(data.matrix, nodes, sorted_rows.rows, cells) for cells in all_cells]
        )
        # Of the groupings along which a variable varies most, the coarsest.
        grouping = np.where(excess.max(0) > _ROW_LEVEL, len(excess) - 1 - excess[::-1].argmax(0), 0)
        if len(data.factor_columns):
            sorted_rows = sorted_rows._replace(rows=sorted_rows.rows[data.numeric_columns])
        between_excess = np.take_along_axis(excess, grouping[None], axis=0)[0]
        return state(sorted_rows, grouping=grouping, between_excess=between_excess, offsets=None)

    def update_model(self, data: ModelData, frontier: Frontier, model: ModelState) -> ModelState:
        """`growth.py` updates it between levels, because a mixed model's number of leaves is a shape."""
        return model

    def test_nodes(
        self, level: Level, frontier: Frontier, model: ModelState, min_size: AnyArray
    ) -> NodeTests:
        """The tests of the frontier's nodes that are not empty, with p-values that are not adjusted."""
        xp = get_namespace(frontier.tree)
        nodes = frontier.partition
        is_open = xp.broadcast_to(nodes.count[:, None] > 0, (len(min_size), len(level.data.is_nominal)))
        tests = NodeTests(*[xp.full(is_open.shape, np.nan, float)] * len(NodeTests._fields))

        def test_grouping(grouping: int, is_tested: AnyArray, tests: NodeTests) -> NodeTests:
            tested_nodes = nodes.select(is_tested.any(1))
            clustering = None
            if self.grouping_count:
                cells = level.data.group_rows(tested_nodes, grouping)
                assert model.between_excess is not None
                clustering = Clustering(cells, model.between_excess[frontier.tree])
            inputs = TestInputs(level, tested_nodes, model.sorted_rows.rows, min_size, is_tested, clustering)
            return NodeTests._make(
                map(partial(xp.where, is_tested), test_variables(self.config, inputs), tests)
            )

        for grouping in range(max(self.grouping_count, 1)):
            is_tested = is_open & (model.grouping is None or model.grouping[frontier.tree] == grouping)
            tests = run_if(is_tested, partial(test_grouping, grouping, is_tested), tests)
        return tests

    def compute_node_statistics(
        self, data: ModelData, frontier: Frontier, model: ModelState
    ) -> ModelStatistics:
        xp = get_namespace(frontier.tree)
        config = self.config
        nodes = frontier.partition
        fits = fit_nodes(config, data, model.offsets, nodes)
        level = Level(data, model.offsets, fits)
        cluster_count = cluster_products = None
        if self.sums_clusters:
            cells = data.group_rows(nodes, -1)
            if fits.joint is None or config.like_r:
                cluster_count, cluster_products = sum_cluster_products(config, level, cells)
            else:  # the sandwich covers the shape too
                joint_level = level._replace(fits=fits.joint)
                cluster_count, cluster_products = sum_cluster_products(
                    get_joint_config(config), joint_level, cells
                )
            if config.like_r:
                level = level._replace(fits=fits._replace(score_products=cluster_products))
        min_size = model.min_size[frontier.tree]
        min_size = xp.where(
            min_size > 0, min_size, _CASES_PER_COEFFICIENT * xp.maximum((~fits.is_aliased).sum(1), 1)
        )
        is_exhausted = fits.is_perfect & ~(fits.is_separated & config.like_r)
        is_tested = (fits.weight >= 2 * min_size) & fits.is_converged & ~is_exhausted
        is_tested &= (frontier.depth < data.max_depth) & model.may_split[frontier.tree]
        tests = self.test_nodes(level, frontier._replace(partition=nodes.select(is_tested)), model, min_size)

        has_test = tests.df > 0
        best_variable = find_first_best(xp.where(has_test, -tests.log_p, -1))
        test_count = xp.where(data.is_adjusted, xp.maximum(has_test.sum(1, keepdims=True), 1), 1)
        log_p = xp.where(
            test_count > 1, adjust_log_p(tests.log_p, test_count, linear_below=0.001), tests.log_p
        )
        return ModelStatistics(
            fits,
            min_size,
            cluster_count,
            cluster_products,
            tests._replace(log_p=log_p),
            best_variable.astype(np.int32),
        )

    def find_marginal_grouping(self, model: ModelState, tree: AnyArray, variable: AnyArray) -> AnyArray:
        """The grouping whose marginal statistic chooses the cut of a variable; -1 if the objective does."""
        if not self.is_marginal:
            return 0 * variable - 1
        assert model.between_excess is not None
        assert model.grouping is not None
        is_between = model.between_excess[tree, variable] > _MOSTLY_BETWEEN
        return get_namespace(tree).where(is_between, model.grouping[tree, variable], -1)

    def find_best_splits(
        self, data: ModelData, frontier: Frontier, model: ModelState, statistics: ModelStatistics
    ) -> tuple[Splits, ModelStatistics]:
        xp = get_namespace(frontier.tree)
        config = self.config
        level = Level(data, model.offsets, statistics.fits)
        variable = statistics.best_variable
        is_significant = xp.exp(statistics.tests.log_p[xp.arange(len(variable)), variable]) < data.alpha
        marginal_grouping = self.find_marginal_grouping(model, frontier.tree, variable)

        def search(grouping: int, is_searched: AnyArray, candidates: CandidateSplits) -> CandidateSplits:
            nodes = frontier.partition.select(is_searched)
            inputs = SearchInputs(level, nodes, variable, None, np.array(np.nan, float), statistics.min_size)
            if grouping >= 0:
                assert model.between_excess is not None
                scores = compute_marginal_scores(
                    config, inputs, grouping, model.between_excess[frontier.tree, variable]
                )
                inputs = inputs._replace(marginal_scores=scores)
            elif config.has_missing and not config.mia and not config.likelihood.linear:
                inputs = inputs._replace(level=_fit_observed_rows(config, inputs))
            return search_splits(config, inputs, self.subset_level_count > 0, candidates)

        candidates = CandidateSplits.create(variable, config.level_count)
        for grouping in range(-1, self.grouping_count * self.is_marginal):
            is_searched = is_significant & (marginal_grouping == grouping)
            candidates = run_if(is_searched, partial(search, grouping, is_searched), candidates)
        splits = self._create_splits(variable, candidates)
        if self.surrogate_count:
            nodes = frontier.partition.select(splits.missing_stays)
            surrogate_config = SurrogateConfig(config, self.surrogate_count)
            splits = splits._replace(
                surrogates=find_surrogates(surrogate_config, data, nodes, model.sorted_rows.rows, splits)
            )
        statistics = statistics._replace(gain=candidates.gain)
        if not config.has_missing:
            return splits._replace(missing_stays=None), statistics
        staying_sums = _sum_staying_rows(
            config, level, frontier.partition.select(splits.missing_stays), splits
        )
        return splits, statistics._replace(staying_sums=staying_sums)

    def _create_splits(self, variable: AnyArray, candidates: CandidateSplits) -> Splits:
        missing_side = candidates.sides[:, -1]
        is_missing_chosen = missing_side != ABSENT
        return Splits(
            variable=select_nodes(candidates.is_found, variable, np.int32(-1)),
            cut=candidates.cut,
            missing_left=select_nodes(is_missing_chosen, missing_side == LEFT, candidates.is_left_heavier),
            sides=candidates.sides[:, : self.subset_level_count],
            missing_chosen=is_missing_chosen if self.config.mia else None,
            missing_stays=candidates.is_found & ~is_missing_chosen,
        )
