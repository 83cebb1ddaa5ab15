"""The plots of a mixed model."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxtree.data.frames import AnyFrame
from jaxtree.inference.terms import describe_coefficients
from jaxtree.mixed.batch_results import MixedFits
from jaxtree.mixed.design import Design
from jaxtree.mixed.results import MixedModel
from jaxtree.plotting import estimates, scales, scatter
from jaxtree.plotting.dispatch import PlotKinds
from jaxtree.plotting.distributions import Box, select_evenly
from jaxtree.plotting.grid import draw_grid
from jaxtree.plotting.options import get_names
from jaxtree.plotting.overview import draw_estimates_overview
from jaxtree.plotting.panel import Panel
from jaxtree.plotting.results.conditional import compute_weighted_boxes
from jaxtree.plotting.results.observed import draw_new_regression_agreement, draw_regression_agreement

_MAX_BOXES = 60


def get_plot_kinds(model: MixedModel) -> PlotKinds:
    """An ordinal model has no residuals, and predicts no number."""
    return (
        {kind: PLOT_KINDS[kind] for kind in ("coefficients", "ranef")}
        if model._design.is_ordinal
        else PLOT_KINDS
    )


def _compute_residuals(model: MixedModel) -> tuple[np.ndarray, str]:
    """Return the residuals that the plots show, and their name."""
    design = model._design
    kind = "deviance" if design.model.family else "pearson"
    title = f"{kind.title()} residual" if design.model.family or design.weights else "Residual"
    return model.residuals(kind).to_numpy(), title


def _create_residual_panels(model: MixedModel) -> list[Panel]:
    residuals, title = _compute_residuals(model)
    return [
        scatter.create_residual_panel(np.asarray(model.predict()), residuals, title),
        scatter.create_qq_panel(residuals, title, "Normality of the residuals"),
    ]


def _describe_random_term(term: str) -> str:
    return "Intercept" if term == "(Intercept)" else get_names().get_name(term)


def _draw_residuals(model: MixedModel) -> Figure:
    return draw_grid(_create_residual_panels(model), note=scatter.describe_sampling(model.n_rows))


def _draw_diagnostics(model: MixedModel) -> Figure:
    panels = _create_residual_panels(model)
    for (group, term), effects in model.ranef().groupby(["group", "term"], sort=False):
        title = f"{get_names().get_name(group)}: {_describe_random_term(term)}"
        panels.append(scatter.create_qq_panel(effects["estimate"].to_numpy(), "Random effect", title))
    return draw_grid(panels, note=scatter.describe_sampling(model.n_rows))


def _draw_cluster_residuals(model: MixedModel) -> Figure:
    """Draw a box of the residuals for each cluster, in the order of their spread."""
    residuals, title = _compute_residuals(model)
    effects = model.ranef()
    panels = []
    notes = []
    for grouping, codes in zip(model._design.groupings, model._training.predictor.codes, strict=True):
        _, clusters, counts = np.unique(codes, return_inverse=True, return_counts=True)
        term_effects = effects[effects["group"] == grouping.name]
        labels = [get_names().get_level(grouping.name, level) for level in term_effects["level"].unique()]
        spread = pd.Series(residuals).groupby(clusters).std().fillna(0).to_numpy()
        order = spread.argsort(kind="stable")
        order = order[select_evenly(len(order), _MAX_BOXES)]
        boxes = compute_weighted_boxes(
            residuals[clusters.argsort(kind="stable")], np.ones(len(codes)), counts
        )
        name = get_names().get_name(grouping.name)
        panels.append(
            _create_cluster_panel([boxes[i] for i in order], [labels[i] for i in order], name, title)
        )
        if len(order) < len(counts):
            notes.append(f"{len(order)} of the {len(counts):,} clusters of {name}, evenly over that order.")
    note = (
        " ".join(["Clusters are in the order of their residuals' SD.", *notes])
        if panels
        else "The model has no clusters."
    )
    return draw_grid(panels, 1, note=note)


def _create_cluster_panel(boxes: list[Box], labels: list[str], name: str, title: str) -> Panel:
    def draw(axes: Axes) -> None:
        axes.axhline(0, **estimates.REFERENCE)
        for position, box in enumerate(boxes):
            box.draw(axes, position)

    y = scales.create_numeric([0, *(box.extent for box in boxes)], title)
    return Panel(scales.create_categorical(labels, name), y, draw, (max(190.0, 11.0 * len(boxes)), 140.0))


def _draw_ranef(model: MixedModel) -> Figure:
    panels: list[Panel] = []
    for group, table in model.ranef().groupby("group", sort=False):
        # A term that is in two blocks is listed twice.
        copies = table.groupby(["term", "level"], sort=False).cumcount()
        tables = {
            _describe_random_term(term) + (f" ({copy + 1})" if copy else ""): effects
            for (term, copy), effects in table.groupby(["term", copies], sort=False)
        }
        terms = {
            term: estimates.Intervals.from_errors(effects["estimate"], effects["se"])
            for term, effects in tables.items()
        }
        levels = [get_names().get_level(group, level) for level in next(iter(tables.values()))["level"]]
        panels += estimates.create_caterpillar_panels(levels, terms, get_names().get_name(group))
    return draw_grid(panels)


def _draw_observed(model: MixedModel, *, data: AnyFrame | None = None) -> Figure:
    if data is not None:
        return draw_new_regression_agreement(model._design, model.predict(data), data)
    observed, weights = model._training.get_observations()
    note = "Training rows, with their random effects."
    return draw_regression_agreement(model._design, observed, np.asarray(model.predict()), weights, note)


def _describe_coefficients(design: Design, dataset: int | None = None) -> dict[str, str]:
    return describe_coefficients(design, get_names(), "Intercept" if design.model.family else "Mean", dataset)


def draw_fits_overview(fits: MixedFits) -> Figure:
    return draw_estimates_overview(fits.table(), _describe_coefficients(fits._design))


def _draw_coefficients(model: MixedModel) -> Figure:
    labels = _describe_coefficients(model._design, int(model._digest.datasets[0]))
    table = model.coef_table()

    def describe(name: str) -> str:
        """The coefficients of a tree's mixed model are named as in "node 3:(Intercept)"."""
        leaf, _, term = name.partition(":")
        return labels.get(name) or f"{leaf}, {labels[term]}"

    return estimates.draw_coefficients(table, list(map(describe, table.index)))


PLOT_KINDS: PlotKinds = {
    "diagnostics": _draw_diagnostics,
    "coefficients": _draw_coefficients,
    "residuals": _draw_residuals,
    "clusters": _draw_cluster_residuals,
    "ranef": _draw_ranef,
    "observed": _draw_observed,
}
