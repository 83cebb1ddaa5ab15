"""The plots of each class of result."""

from collections.abc import Callable, Mapping
from typing import Any

from matplotlib.figure import Figure

from jaxtree.conditional.results import ConditionalTree
from jaxtree.confirmation.discovery import Discoveries, Discovery
from jaxtree.confirmation.results import Confirmation, Confirmations
from jaxtree.data.estimate_table import EstimateTable
from jaxtree.data.results import Result
from jaxtree.forest.results import Forest, ForestFits
from jaxtree.imputation.chained import ChainedImputations
from jaxtree.imputation.pooled_results import PooledFits, PooledModel
from jaxtree.inference.methods import list_variables
from jaxtree.inference.stability import Stability
from jaxtree.mixed.batch_results import MixedFits
from jaxtree.mixed.results import MixedModel
from jaxtree.mixed_trees.results import MixedTree
from jaxtree.model_based.results import ModelTree
from jaxtree.multibinary.results import MultibinaryTree
from jaxtree.plotting.dispatch import PlotKinds, draw_kind
from jaxtree.plotting.options import FIGURE_OPTIONS, apply_options
from jaxtree.plotting.results import (
    conditional,
    confirmation,
    forest,
    imputation,
    mixed,
    mixed_trees,
    model_based,
    multibinary,
    sample_size,
    simulation,
    stability,
    study_diagnostics,
    tree,
)
from jaxtree.plotting.results.estimate_table import draw_estimate_table
from jaxtree.simulation.power_curve import SampleSize
from jaxtree.simulation.results import Study
from jaxtree.tree.fits import TreeFits
from jaxtree.tree.tree import Tree

# By class, its kinds of plot, or a function of the result that returns them. A subclass inherits its entry.
_PLOT_KINDS: dict[type, PlotKinds | Callable[[Any], PlotKinds]] = {
    ChainedImputations: imputation.PLOT_KINDS,
    ConditionalTree: conditional.get_plot_kinds,
    Confirmation: confirmation.CONFIRMATION_KINDS,
    Confirmations: {"overview": confirmation.draw_fits_overview},
    Discoveries: {"overview": confirmation.draw_fits_overview},
    Discovery: confirmation.DISCOVERY_KINDS,
    EstimateTable: {"intervals": draw_estimate_table},
    Forest: forest.get_plot_kinds,
    ForestFits: {"overview": forest.draw_fits_overview},
    MixedFits: {"overview": mixed.draw_fits_overview},
    MixedModel: mixed.get_plot_kinds,
    MixedTree: mixed_trees.get_plot_kinds,
    ModelTree: model_based.get_plot_kinds,
    MultibinaryTree: multibinary.PLOT_KINDS,
    PooledFits: {"overview": imputation.draw_pooled_overview},
    PooledModel: {"coefficients": imputation.draw_pooled_coefficients},
    Stability: stability.PLOT_KINDS,
    SampleSize: {"curve": sample_size.draw_power_curve},
    Study: {
        "summary": simulation.draw_study,
        "zipper": study_diagnostics.draw_zippers,
        "nested_loop": study_diagnostics.draw_nested_loops,
    },
    TreeFits: {"overview": tree.draw_fits_overview},
}


def draw_result(result: Result | EstimateTable, kind: str | None, options: Mapping[str, object]) -> Figure:
    """Draw the plot `kind` of `result`."""
    kinds = next(_PLOT_KINDS[cls] for cls in type(result).__mro__ if cls in _PLOT_KINDS)
    kind_options = {name: value for name, value in options.items() if name not in FIGURE_OPTIONS}
    with apply_options(options, list_variables(result) if isinstance(result, Tree) else ()):
        return draw_kind(kinds if isinstance(kinds, Mapping) else kinds(result), result, kind, kind_options)
