"""The bootstrap's t ratios for model-based and GLMM trees."""

import numpy as np

from jaxtree.data.batch import Batch
from jaxtree.data.statuses import OK
from jaxtree.inference.calibration import LeafRatios
from jaxtree.inference.refitting import Refitter
from jaxtree.inference.resampling import Resamples, take_rows
from jaxtree.mixed_trees.leaf_fits import fit_trees
from jaxtree.mixed_trees.model import attach_mixed_estimates
from jaxtree.mixed_trees.results import MixedTreeFits
from jaxtree.model_based.design import TreeDesign
from jaxtree.model_based.results import ModelTreeFits
from jaxtree.runtime.jax_config import compute_scope
from jaxtree.tree.fits import TreeFits
from jaxtree.tree.nodes import Nodes, StatisticsTable


def compute_model_ratios(
    refitter: Refitter, terms: list[str], resamples: Resamples, fits: TreeFits, leaves: np.ndarray
) -> LeafRatios:
    """Compare the coefficients `terms` of the `leaves` with the training sample's in their subgroups."""
    assert isinstance(fits, ModelTreeFits)
    resampled = _select_terms(fits._nodes.take(leaves), fits._model.design, terms)
    if isinstance(fits, MixedTreeFits):
        nodes, design = _refit_mixed_models(fits, resamples.original)
        original = _select_terms(nodes.take(leaves), design, terms)
    else:
        subgroups = _fit_subgroups(refitter, fits, resamples.original, leaves)
        assert isinstance(subgroups, ModelTreeFits)
        original = _select_terms(subgroups._nodes, subgroups._model.design, terms)
    # An aliased term changes the meaning of the others.
    is_comparable = (resampled["aliased"] == original["aliased"]).all(1) & (original["n"] > 0)
    is_comparable &= ~resampled["separated"] & ~resampled["unconverged"]
    se = np.where(
        is_comparable[:, None] & ~resampled["aliased"] & (resampled["se"] > 0), resampled["se"], np.nan
    )
    return LeafRatios((resampled["coefficients"] - original["coefficients"]) / se, resampled["t_df"])


def _select_terms(nodes: Nodes, design: TreeDesign, terms: list[str]) -> StatisticsTable:
    """Return the node statistics with a column for each of `terms`.

    If no dataset of `design` has a level, it lacks that level's term, which then counts as aliased.
    """
    statistics = nodes.node_statistics
    statistics = statistics | {"t_df": np.broadcast_to(statistics["t_df"].T, statistics["se"].T.shape).T}
    indices = [design.names.index(term) if term in design.names else -1 for term in terms]
    fill_values = {"coefficients": 0.0, "se": np.nan, "t_df": np.inf, "aliased": True}
    return statistics | {
        name: np.where(np.array(indices) >= 0, statistics[name][:, indices], fill_value)
        for name, fill_value in fill_values.items()
    }


def _fit_subgroups(refitter: Refitter, fits: TreeFits, original: Batch, leaves: np.ndarray) -> TreeFits:
    """Fit the node model to the rows of `original` in each of the `leaves`, as a tree with no split."""
    node_of_row = (np.asarray(fits.predict(original, "node")) - 1 + fits._roots[:, None]).ravel()
    rows = np.flatnonzero(np.isin(node_of_row, leaves))
    rows = rows[node_of_row[rows].argsort(kind="stable")]
    lengths = np.bincount(leaves.searchsorted(node_of_row[rows]), minlength=len(leaves))
    subgroups = refitter.sample.create_batch(
        [take_rows(original.column(n), rows) for n in original.columns], lengths
    )
    # No node is large enough to be tested.
    return refitter.fit(subgroups, maxdepth=0, minsize=np.finfo(np.float32).max / 4, prune=None)


def _refit_mixed_models(fits: MixedTreeFits, original: Batch) -> tuple[Nodes, TreeDesign]:
    """Return the trees of `fits` with their mixed models' coefficients on `original`, and its design."""
    source = fits._model.design
    with compute_scope():
        design = TreeDesign(
            source.formula.text, original, source.options, source.likelihood, source.regression.model
        )
    datasets = np.flatnonzero(fits._status == OK)
    leaf_fits = fit_trees(design, fits._nodes.take_trees(datasets), datasets)
    nodes = attach_mixed_estimates(design, fits._nodes, np.arange(len(fits)), leaf_fits)
    nodes.node_statistics["n"] = np.where(
        np.isnan(nodes.node_statistics["se"]).all(1), 0, nodes.node_statistics["n"]
    )
    return nodes, design
