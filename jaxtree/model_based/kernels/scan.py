"""The best cut of sorted rows, by any criterion that depends only on sums over the left child."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxtree.model_based.kernels.lanes import spread_over_lanes, write_lanes
from jaxtree.ops.indexing import gather
from jaxtree.ops.ragged import (
    MAXIMUM,
    FirstMaximum,
    Tiles,
    Tiling,
    cumulate,
    fold_tiles,
    reduce_lanes,
    reduce_tiles,
)
from jaxtree.tree.child_sizes import is_admissible
from jaxtree.tree.partition import RowPartition


class Criterion(NamedTuple):
    """Arrays of sums have the shape (width, block, lanes), and the cases come first."""

    read: Callable[[Array, Array, Array], Array]  # (segments, rows, is_valid) to each row's summands
    score: Callable[[Array, Array, Array], Array]  # (segments, left sums, totals) to scores of 0 or more
    totals: Float[Array, "segments width"]
    # (segments, left sums, totals) to the fraction of the information that is on the left
    locate: Callable[[Array, Array, Array], Array] | None = None


class BestCuts(NamedTuple):
    score: Float[Array, " segments"]  # -1 if no cut is admissible
    offset: Int[Array, " segments"]  # of the last row on the left
    left_sums: Float[Array, "segments width"]
    # With `Criterion.locate`: the number of admissible cuts, and their largest left and right fractions.
    cut_count: Float[Array, " segments"]
    extents: Float[Array, "segments 2"]
    # If asked for, by index in the partition's order: each cut's score or -1, and its left child's cases.
    all_cuts: Float[Array, "rows 2"] | None

    @staticmethod
    def create(xp: ModuleType, segment_count: int, width: int, row_count: int | None = None) -> "BestCuts":
        return BestCuts(
            score=xp.full(segment_count, -1.0, float),
            offset=xp.zeros(segment_count, np.int32),
            left_sums=xp.zeros((segment_count, width)),
            cut_count=xp.zeros(segment_count),
            extents=xp.zeros((segment_count, 2)),
            all_cuts=None if row_count is None else xp.full((row_count, 2), -1.0, float),
        )


def scan_cuts(
    tiling: Tiling,
    segments: RowPartition,
    read_values: Callable[[Array, Array], Array] | None,
    criterion: Criterion,
    min_weight: Float[Array, " segments"],
    keeps_all: bool = False,
) -> BestCuts:
    """Of tied cuts the first wins. Without `read_values(segments, rows)` there are cuts inside ties too."""
    segment_count, width = criterion.totals.shape
    tiling = tiling.fit_width(2 * width)

    def scan_block(tiles: Tiles, state: tuple[Array, FirstMaximum, BestCuts]) -> tuple:
        carry, maximum, best = state
        indices = segments.get_indices(tiles.segment, tiles.offsets)
        rows = gather(segments.order, indices)
        left, carry = cumulate(criterion.read(tiles.segment, rows, tiles.is_valid), carry, tiles, tiling)
        totals, count, node_min_weight = spread_over_lanes(
            (criterion.totals, segments.count, min_weight), tiles.segment
        )
        has_next = tiles.offsets + 1 < count
        is_cut = has_next & is_admissible(left[0], totals[0], node_min_weight)
        if read_values:
            next_rows = gather(segments.order, indices + has_next)
            is_cut &= read_values(tiles.segment, rows) < read_values(tiles.segment, next_rows)
        is_cut &= tiles.is_valid
        scores = jnp.where(is_cut, jnp.fmax(criterion.score(tiles.segment, left, totals), 0), -1)
        maximum = maximum.update(scores, [], tiles, tiling)

        lane = gather(maximum.offset, tiles.segment) - tiles.offsets[:, 0]
        has_best = (lane >= 0) & (lane < tiling.tile_size) & tiles.is_valid[:, 0]
        best_sums = jnp.take_along_axis(left, lane[None, :, None], axis=2, mode="clip")[..., 0].T
        best = best._replace(left_sums=write_lanes(best.left_sums, tiles.segment, has_best, best_sums))
        if criterion.locate:
            fraction = criterion.locate(tiles.segment, left, totals)
            extents = reduce_lanes([jnp.where(is_cut, side, 0) for side in (fraction, 1 - fraction)], MAXIMUM)
            best = best._replace(
                cut_count=reduce_tiles(best.cut_count, is_cut.sum(1, float), tiles, tiling),
                extents=reduce_tiles(best.extents, jnp.stack(extents, axis=1), tiles, tiling, MAXIMUM),
            )
        if best.all_cuts is not None:
            cuts = jnp.stack([scores, left[0]], axis=-1)
            best = best._replace(all_cuts=write_lanes(best.all_cuts, indices, is_cut, cuts))
        return carry, maximum, best

    maximum = FirstMaximum.create(segment_count)
    best = BestCuts.create(jnp, segment_count, width, len(segments.order) if keeps_all else None)
    _, maximum, best = fold_tiles(segments.count, tiling, scan_block, (jnp.zeros(width), maximum, best))
    return best._replace(score=maximum.score, offset=jnp.where(maximum.score >= 0, maximum.offset, 0))
