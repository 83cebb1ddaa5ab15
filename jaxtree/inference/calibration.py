"""Bootstrap calibration of the intervals in a tree's leaves (after Loh and others 2016).

The tree is grown again on each resample. In each of that tree's leaves, the resample's estimate is compared
with the training sample's estimate for the same subgroup. The spread of these t ratios, relative to that of
Student's t, is the factor by which the search makes the conditional standard errors too small.

The search biases a leaf more the weaker its split is. So a leaf below a strong split is compared with such
leaves of resampled trees of the same depth, and a leaf below a weak one with all leaves of deeper resampled
trees. Resamples take the sample's noise for signal, so a weak split also has a minimum factor.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from jaxtree.inference.refitting import Refitter
from jaxtree.inference.resample_fits import map_resample_fits
from jaxtree.inference.resampling import Resamples
from jaxtree.tree.fits import TreeFits
from jaxtree.tree.nodes import Nodes
from jaxtree.tree.tree import Tree

# A split is wholly strong below the first p-value and wholly weak above the second; in between, partly both.
_STRONG_P_VALUE = 1e-8
_WEAK_P_VALUE = 1e-4
_RESAMPLED_STRONG_P_VALUE = 1e-5
_STRONG_QUANTILE = 0.96
_WEAK_QUANTILE = 0.97
# A leaf of few repeated rows has a huge ratio, so that quantile is at most this times the 95th percentile.
_MAX_TAIL_RATIO = 1.4
# The error of a weak split's contrast, relative to a prespecified one's, if the split is real or is false.
_REAL_SPLIT_ERROR = 1.9
_FALSE_SPLIT_ERROR = 2.6
_MIN_WEAK_FACTOR = 1.35
_NOMINAL_QUANTILE = 0.975  # of Student's t, for a two-sided 95% interval
_EXTRA_DEPTH = 1
_MIN_STRONG_LEAF_COUNT = 30
_MIN_RESAMPLE_COUNT = 50
_MAX_RESAMPLE_COUNT = 100
_MAX_ROW_COUNT = 10_000_000  # in all resamples together, unless that leaves too few resamples
_SEED = 0


class LeafRatios(NamedTuple):
    """The t ratios in some leaves, with the axes (leaves, terms). NaN marks a ratio that is undefined."""

    ratios: np.ndarray
    df: np.ndarray


class _ResampledLeaves(NamedTuple):
    ratios: np.ndarray  # (leaves, terms): the absolute t ratios over their nominal limit
    is_strong: np.ndarray
    minimum_factors: np.ndarray


# Takes resamples, their trees, and the indices of leaves among the nodes of those trees.
type ComputeRatios = Callable[[Resamples, TreeFits, np.ndarray], LeafRatios]


def get_resample_count(row_count: int) -> int:
    """Return the number of resamples for a sample of `row_count` rows."""
    return min(max(_MAX_ROW_COUNT // row_count, _MIN_RESAMPLE_COUNT), _MAX_RESAMPLE_COUNT)


def estimate_inflation(
    tree: Tree, refitter: Refitter, compute_ratios: ComputeRatios, term_count: int
) -> np.ndarray:
    """Return the factor, at least 1, for each node with an id and each term. The root's is 1."""
    is_shown = tree._get_ids() > 0
    with np.errstate(divide="ignore"):
        weakness = np.log(_get_parent_p_values(tree)[is_shown][1:, None] / _STRONG_P_VALUE)
    weakness = np.clip(weakness / np.log(_WEAK_P_VALUE / _STRONG_P_VALUE), 0, 1)
    inflation = np.zeros((len(weakness), term_count))
    if (weakness > 0).any():
        leaves = _run_bootstrap(refitter, compute_ratios, tree.depth + _EXTRA_DEPTH, term_count)
        ratios = leaves.ratios / leaves.minimum_factors[:, None]
        limits = _MAX_TAIL_RATIO * _compute_quantiles(ratios, 0.95)
        quantiles = np.minimum(_compute_quantiles(ratios, _WEAK_QUANTILE), limits)
        minimum_factors = _compute_minimum_factors(tree._nodes)[is_shown][1:, None]
        inflation += weakness * minimum_factors * np.maximum(quantiles, 1)
    if (weakness < 1).any():
        leaves = _run_bootstrap(refitter, compute_ratios, tree.depth, term_count)
        has_enough = leaves.is_strong.sum() >= _MIN_STRONG_LEAF_COUNT
        ratios = leaves.ratios[leaves.is_strong] if has_enough else leaves.ratios
        inflation += (1 - weakness) * np.maximum(_compute_quantiles(ratios, _STRONG_QUANTILE), 1)
    return np.concatenate([np.ones((1, term_count)), inflation])


def _compute_minimum_factors(nodes: Nodes) -> np.ndarray:
    """Return the factor that each node needs after a weak split.

    In a node with a fraction f of its parent's rows, 1 - f of the estimate's variance is that of the selected
    contrast. A weak split is more often false the nearer it is to an end, and if it is not the first.
    """
    sizes = nodes.node_statistics["n"]
    parents = nodes.get_visible_parents()
    parent_sizes = np.where(sizes[parents] > 0, sizes[parents], 1)  # a failed resample has no rows
    fractions = np.minimum(sizes / parent_sizes, 1)
    doubt = np.where(parents[parents] >= 0, 1, (2 * fractions - 1) ** 2)
    contrast_error = _REAL_SPLIT_ERROR + doubt * (_FALSE_SPLIT_ERROR - _REAL_SPLIT_ERROR)
    return np.maximum(np.sqrt(fractions + (1 - fractions) * contrast_error**2), _MIN_WEAK_FACTOR)


def _get_parent_p_values(trees: Tree | TreeFits) -> np.ndarray:
    """Return the p-value of the split above each node; 1 if it was not tested. A root's is arbitrary."""
    p_values = trees._model.compute_p_values(trees._nodes)
    return np.nan_to_num(p_values, nan=1)[trees._nodes.get_visible_parents()]


def _run_bootstrap(
    refitter: Refitter, compute_ratios: ComputeRatios, maxdepth: int, term_count: int
) -> _ResampledLeaves:
    def summarise(resamples: Resamples, fits: TreeFits) -> _ResampledLeaves:
        leaves = select_leaves(fits)
        relative_ratios = np.empty((0, term_count))
        if len(leaves):
            ratios, df = compute_ratios(resamples, fits, leaves)
            relative_ratios = abs(ratios) / scipy.special.stdtrit(df, _NOMINAL_QUANTILE)
        is_strong = _get_parent_p_values(fits)[leaves] < _RESAMPLED_STRONG_P_VALUE
        return _ResampledLeaves(relative_ratios, is_strong, _compute_minimum_factors(fits._nodes)[leaves])

    count = get_resample_count(refitter.sample.row_count)
    chunks = map_resample_fits(refitter, summarise, count, _SEED, maxdepth=maxdepth)
    return _ResampledLeaves._make(map(np.concatenate, zip(*chunks, strict=True)))


def select_leaves(fits: TreeFits) -> np.ndarray:
    """Return the leaves of the trees that were fitted and, like the calibrated tree, have a split."""
    _, node_ids = fits._get_datasets_and_ids()
    return np.flatnonzero((fits._nodes.size == 1) & (node_ids > 1))


def _compute_quantiles(ratios: np.ndarray, probability: float) -> np.ndarray:
    """A term with no finite ratio, such as one that is fitted exactly, has no error to inflate."""
    columns = (column[np.isfinite(column)] for column in ratios.T)
    return np.array([np.quantile(column, probability) if len(column) else 0 for column in columns])
