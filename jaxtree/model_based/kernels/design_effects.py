"""The statistic of each variable's best contrast, with the clusters as the independent units.

The contrast's variance has a part within clusters and a part between them, and the second has few degrees
of freedom. The clusters' own contributions then show what that model misses: autocorrelation, an effect that
differs between clusters, or a variance between them that is not constant.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtree.model_based.kernels.cells import CellTiles, get_cell_tiling, sum_over_cells
from jaxtree.model_based.kernels.contrasts import CLUSTER_EVIDENCE, get_scores, weigh_evidence
from jaxtree.model_based.kernels.lanes import sum_dimensions
from jaxtree.model_based.kernels.scores import CASES, ScoreTable
from jaxtree.ops.backend import AnyArray, get_namespace
from jaxtree.ops.indexing import arange, gather, gather_cells
from jaxtree.ops.ragged import Tiles, Tiling, reduce_lanes, sum_by_segment
from jaxtree.runtime.compilation import stage
from jaxtree.tree.partition import Runs

_MAX_LEVERAGE = 0.9
_MAX_SHARED_EVIDENCE = 2.5  # standard errors that one variable can lend to the others
_FEW_CELLS = 15  # twice as many are many
# Standard errors that are added to the evidence of a design effect.
_FEW_CELLS_BONUS = 0.5
_BETWEEN_CELLS_BONUS = 1.0
_MAX_DESIGN_EFFECT_ERROR = 1.7  # the factor by which a design effect's estimate is taken to fall short
_TINY = 1e-300


class CutWeights(NamedTuple):
    """The contrast of each numeric variable's best cut."""

    # (nodes, 1 + 2 directions, variables): the cut, and by direction the weights to its left and its right
    table: AnyArray

    def read(self, nodes: Array, values: Array) -> Array:
        """From the rows' `values` to their weights for their scores: (directions, block, tile, variables)."""
        entries = gather(self.table, nodes).swapaxes(0, 1)[:, :, None]
        left, right = jnp.split(entries[1:], 2)
        return jnp.where(values <= entries[0], left, right)


class LevelWeights(NamedTuple):
    """The contrast of each factor's levels."""

    table: AnyArray  # (nodes, variables, levels, directions)

    def read(self, nodes: Array, values: Array) -> Array:
        """As `CutWeights.read`."""
        _, variable_count, level_count, direction_count = self.table.shape
        indices = (nodes[:, None, None] * variable_count + arange(variable_count)) * level_count
        indices += jnp.fmax(values, 0).astype(np.int32)
        return jnp.moveaxis(gather(self.table.reshape(-1, direction_count), indices), -1, 0)


class Contrasts(NamedTuple):
    """They are scaled so that their value and their approximate variance are `pooled_statistic`."""

    matrix: Array
    columns: AnyArray  # of the variables in `matrix`
    weights: CutWeights | LevelWeights
    pooled_statistic: AnyArray  # (nodes, variables)


class ClusterTest(NamedTuple):
    """Each field has the shape (nodes, variables)."""

    statistic: AnyArray  # Wald's
    inverse_df: AnyArray  # of its variance
    design_effect: AnyArray  # the clusters' own variance, relative to that
    design_effect_df: AnyArray
    between_fraction: AnyArray  # of the variance
    cell_count: AnyArray


@stage
def _sum_cluster_terms(tiling: Tiling, scores: ScoreTable, runs: Runs, contrasts: Contrasts) -> Array:
    """(nodes, terms, variables)."""
    assert scores.cell_model is not None
    read_cell_terms = scores.cell_model.read
    p = scores.direction_count
    variable_count = len(contrasts.columns)
    row_tiling = get_cell_tiling(tiling, variable_count * (p + 3))
    cell_tiling = row_tiling._replace(block_size=max(row_tiling.block_size // 4, 1))

    def sum_cell_tiles(cells: CellTiles) -> Array:
        rows = runs.rows.take(cells.indices.reshape(-1), cells.is_valid.reshape(-1))
        nodes = cells.nodes.repeat(cell_tiling.tile_size)

        def sum_row_tiles(tiles: Tiles) -> Array:
            row_indices = rows.get_rows(tiles)
            columns = scores.read(row_indices, tiles.is_valid)[..., None]
            cases = columns[CASES]
            values = gather_cells(contrasts.matrix, row_indices[..., None], contrasts.columns)
            contrast = contrasts.weights.read(gather(nodes, tiles.segment), values)
            value = sum_dimensions(contrast * get_scores(columns, p))
            terms = [value, value**2 / jnp.where(cases > 0, cases, 1), cases * sum_dimensions(contrast**2)]
            return jnp.stack(reduce_lanes([*terms, *(cases * contrast)]), axis=1)

        sums = sum_by_segment(rows.count, row_tiling, sum_row_tiles)
        sums = jnp.moveaxis(sums.reshape(*cells.indices.shape, -1, variable_count), 2, 0)
        value, row_squares, contrast_squares = sums[:3]
        size, _, shrunk_sums, information = (term[..., None] for term in read_cell_terms(cells))
        means = sums[3:] / size
        within = jnp.maximum(contrast_squares - size * sum_dimensions(means**2), 0)
        between = size * sum_dimensions(information * means**2)
        variance = within + between
        leverage = variance / jnp.maximum(gather(contrasts.pooled_statistic, cells.nodes)[:, None], _TINY)
        inflation = 1 / (1 - jnp.minimum(leverage, _MAX_LEVERAGE))
        terms = [value, sum_dimensions(means * shrunk_sums), within, between, variance**2, row_squares]
        terms += [
            contrast_squares,
            inflation * value**2,
            inflation * value * variance,
            inflation * variance**2,
        ]
        return jnp.stack(reduce_lanes(terms), axis=1)

    return sum_over_cells(cell_tiling, runs, sum_cell_tiles)


def test_contrasts(
    tiling: Tiling, scores: ScoreTable, runs: Runs, contrasts: Contrasts, df: AnyArray
) -> ClusterTest:
    assert scores.cell_model is not None
    xp = get_namespace(df)
    totals = _sum_cluster_terms(tiling, scores, runs, contrasts).swapaxes(0, 1)
    value, between_value, within, between, variance_squares, row_squares, contrast_squares = totals[:7]
    variance = within + between + _TINY
    rank = scores.summary.rank[:, None]

    # As in Pillai's trace, the contrast explains a fraction of the squares between cells.
    between_df = xp.minimum(rank, df / xp.maximum(rank, 1)) * (scores.cell_model.cell_count[:, None] - 1)
    between_df = xp.maximum(between_df, 1)
    fitted_df = 1 + (df - 1) * between / variance
    residual_df = xp.maximum(between_df - fitted_df, 1)
    residual = xp.maximum(between_df - between_value**2 / (between + _TINY), 1e-9)
    residual = xp.where(between_df > fitted_df + 0.5, residual, 1)

    slope = value / variance
    robust_variance = totals[7] - 2 * slope * totals[8] + slope**2 * totals[9]
    # The rows' own squares are allowed for elsewhere.
    row_ratio = row_squares / (contrast_squares + _TINY) * rank / scores.summary.mean_norm[:, None]
    expected = (within + between * residual / xp.maximum(between_df - 1, 1)) * xp.maximum(row_ratio, 1)
    return ClusterTest(
        statistic=value**2 / (within + between * residual / residual_df + _TINY),
        inverse_df=(between / variance) ** 2 / residual_df,
        design_effect=xp.maximum(robust_variance, 0) / (expected + _TINY),
        design_effect_df=xp.maximum(variance**2 / (variance_squares + _TINY) - 1, 1e-3),
        between_fraction=between / variance,
        cell_count=xp.broadcast_to(scores.cell_model.cell_count[:, None], variance.shape),
    )


def convert_to_chi_square(test: ClusterTest, df: AnyArray) -> AnyArray:
    """The chi-square(`df`) statistic that has the same tail. `df` is 0 where there is no test."""
    xp = get_namespace(df)
    is_tested = df > 0
    # Wilson and Hilferty's normal score of the design effect.
    variance = 2 / (9 * test.design_effect_df)
    z = xp.where(is_tested, (xp.cbrt(test.design_effect) - 1 + variance) / xp.sqrt(variance), 0)
    z *= xp.minimum(test.design_effect_df, 1)  # a contrast that rests on one cluster cannot show any
    # Autocorrelation shows in every variable that is smooth in time, so they share their evidence.
    shared_z = z.clip(-_MAX_SHARED_EVIDENCE, _MAX_SHARED_EVIDENCE).sum(1, keepdims=True)
    shared_z /= xp.sqrt(xp.maximum(is_tested.sum(1, float, keepdims=True), 1))
    # Few clusters give weak evidence of autocorrelation. With many, allowing for unequal variances between
    # them costs little power.
    has_many_cells = (test.cell_count / _FEW_CELLS - 1).clip(0, 1)
    shared_z = shared_z + _FEW_CELLS_BONUS * (1 - has_many_cells)
    z += _BETWEEN_CELLS_BONUS * has_many_cells * test.between_fraction
    evidence = weigh_evidence(xp.maximum(z, shared_z), CLUSTER_EVIDENCE)
    statistic = test.statistic / (1 + evidence * xp.maximum(test.design_effect - 1, 0))
    inverse_df = xp.maximum(test.inverse_df, evidence**2 / test.design_effect_df)
    # With few clusters the F distribution's tail is so heavy that it would hide even an overwhelming effect.
    min_statistic = test.statistic / (_MAX_DESIGN_EFFECT_ERROR * xp.maximum(test.design_effect, 1))
    statistics = xp.stack([statistic, min_statistic])
    inverse_dfs = xp.maximum(xp.stack([inverse_df, test.inverse_df]), np.float64(1e-12))
    return _convert_f_statistic(statistics, xp.maximum(df, 1), inverse_dfs).max(0)


def _convert_f_statistic(statistic: AnyArray, df: AnyArray, inverse_df: AnyArray) -> AnyArray:
    """The chi-square(`df`) value that has the tail of `statistic` under `df` F(`df`, 1 / `inverse_df`)."""
    xp = get_namespace(df)
    bartlett = xp.maximum(1 / inverse_df + df / 2 - 1, 0) * xp.log1p(statistic * inverse_df)
    # Bartlett's approximation is exact for a `df` of 2, but too large if that exceeds the denominator's.
    root = xp.cbrt(statistic / df)
    variance = 2 / (9 * df)
    denominator_variance = 2 / 9 * inverse_df
    z = ((1 - denominator_variance) * root - 1 + variance) / xp.sqrt(
        denominator_variance * root**2 + variance
    )
    paulson = df * xp.maximum(1 - variance + z * xp.sqrt(variance), 0) ** 3
    return xp.where(df > 2, xp.minimum(bartlett, paulson), bartlett)
