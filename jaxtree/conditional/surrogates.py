"""Surrogate splits: the tree's own tests and cuts, with the side of a node's split as the response."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtree.conditional.kernels.arrays import ConditionalArrays
from jaxtree.conditional.kernels.association import SumOptions, sum_predictors
from jaxtree.conditional.kernels.node_tests import NodeTestConfig, run_tests, score_tests
from jaxtree.conditional.kernels.sample import Sample
from jaxtree.conditional.search import SearchConfig, SearchRequest, add_splits, group_by_cluster
from jaxtree.ops.backend import get_namespace
from jaxtree.ops.indexing import arange, gather, gather_cells
from jaxtree.ops.loops import repeat, run_if
from jaxtree.ops.ragged import TIE_TOLERANCE, Tiles, reduce_lanes, sum_by_segment
from jaxtree.runtime.compilation import stage
from jaxtree.stats.p_values import find_first_best
from jaxtree.tree.partition import RowPartition, Runs
from jaxtree.tree.splits import Splits, Surrogate, find_known_side


class SurrogateConfig(NamedTuple):
    """The layouts of both the tests and the search have one numeric response."""

    count: int
    tests: NodeTestConfig
    search: SearchConfig


@stage
def _rank_columns(
    config: SurrogateConfig,
    data: ConditionalArrays,
    partition: RowPartition,
    runs: Runs | None,
    imitated: Splits,
) -> Array:
    """(surrogates, nodes): the other columns, by their tests against the side; -1 where there are no more."""
    tests = config.tests
    sample = Sample(data.matrix, partition, tests.layout, tests.tiling, imitated)
    sums = sum_predictors(
        sample, tests.layout.predictors, SumOptions(tests.is_maximum, uses_float32=tests.uses_float32)
    )
    is_other = arange(tests.layout.predictors.column_count)[None] != imitated.variable[:, None]
    variables = data.variable_of_column[None]
    score = score_tests(tests, data, run_tests(tests, sample, runs, sums, is_other), variables).score

    def pop_best(score: Array, _: None) -> tuple[Array, Array]:
        best = find_first_best(score, variables)
        columns = jnp.where(score.max(1) >= 0, gather(data.column_of_variable, best), -1)
        return jnp.where(variables == best[:, None], -1, score), columns

    return lax.scan(pop_best, score, length=config.count)[1]


@stage
def _measure_agreement(
    config: SearchConfig, matrix: Array, request: SearchRequest, splits: Splits
) -> Surrogate:
    sample = request.select(splits.variable >= 0).to_sample(config, matrix)

    def sum_tiles(tiles: Tiles) -> tuple[Array, ...]:
        rows = sample.partition.get_rows(tiles)
        weights, sides = sample.read_influence(rows, tiles.segment, tiles.is_valid)
        nodes = tiles.segment[:, None]
        values = gather_cells(matrix, rows, jnp.maximum(gather(splits.variable, nodes), 0))
        is_left, is_unknown = find_known_side(values, nodes, splits)
        weights = jnp.where(is_unknown, 0, weights)
        agrees = is_left == (sides[..., 0] == 1)
        return reduce_lanes(
            [weights * mask for mask in (is_left & agrees, is_left & ~agrees, agrees, ~agrees)]
        )

    left_agreeing, left_opposing, agreeing, opposing = sum_by_segment(
        sample.partition.count, config.tiling, sum_tiles
    )
    # As in R, a surrogate's left side goes where most of its rows went.
    reverses = left_agreeing * (1 + TIE_TOLERANCE) < left_opposing
    agreement = jnp.where(reverses, opposing, agreeing) / jnp.maximum(agreeing + opposing, 1e-300)
    return Surrogate(splits.variable, splits.cut, splits.sides, reverses, agreement)


def find_surrogates(
    config: SurrogateConfig, data: ConditionalArrays, partition: RowPartition, splits: Splits
) -> tuple[Surrogate, ...]:
    """Best first. A split whose missing rows have a side of their own gets none."""
    xp = get_namespace(splits.variable)
    is_imitated = splits.variable >= 0
    if splits.missing_chosen is not None:
        is_imitated &= ~splits.missing_chosen
    partition = partition.select(is_imitated)
    data = data._replace(search_level_counts=data.level_counts)
    blank = config.search.create_blank_splits(splits.variable)
    zeros = xp.zeros(len(is_imitated))

    def find_all(surrogates: Surrogate) -> Surrogate:
        runs = group_by_cluster(config.search.layout, data.matrix, partition)
        columns = _rank_columns(config, data, partition, runs, splits)

        def add_surrogate(rank: Array | int, surrogates: Surrogate) -> Surrogate:
            request = SearchRequest(partition, columns[rank], zeros, splits)
            surrogate = _measure_agreement(
                config.search, data.matrix, request, add_splits(config.search, data, request, blank)
            )
            is_rank = np.arange(config.count) == rank
            return jax.tree.map(
                lambda new, old: xp.where(is_rank, new.T[..., None], old.T).T, surrogate, surrogates
            )

        return repeat(config.count, add_surrogate, surrogates)

    none = Surrogate(blank.variable, blank.cut, blank.sides, blank.missing_left, zeros)
    stacked = run_if(
        is_imitated, find_all, jax.tree.map(lambda array: xp.stack([array] * config.count), none)
    )
    return tuple(Surrogate(*(array[rank] for array in stacked)) for rank in range(config.count))
