"""Panels in aligned rows and columns."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from jaxtree.plotting.layout import (
    Arrange,
    FigureLayout,
    check_panel_count,
    decorate_axes,
    exceeds_page_height,
    render,
    sort_by_page_fit,
)
from jaxtree.plotting.options import get_options, get_root_figure
from jaxtree.plotting.panel import MeasuredPanel, Panel, align_titles
from jaxtree.plotting.style import LegendEntry

_GAP = 16.0
_MAX_PAGE_PANELS = 12
_NARROW_STRETCHES = (0.7, 0.55)  # of the panels' widths, tried if fewer columns would exceed a page's height


class _Grid:
    def __init__(self, panels: Sequence[Panel], column_count: int, stretch: tuple[float, float]) -> None:
        self._panels = [MeasuredPanel(panel.stretch(stretch)) for panel in panels]
        self._column_count = column_count
        columns = [self._panels[first::column_count] for first in range(min(column_count, len(panels)))]
        for column in columns:
            align_titles(column)
        rows = [self._panels[first : first + column_count] for first in range(0, len(panels), column_count)]
        self._lefts, self._widths, width = _position_tracks(
            [[(p.left, p.width, p.right) for p in column] for column in columns]
        )
        self._tops, _, height = _position_tracks([[(p.top, p.height, p.bottom) for p in row] for row in rows])
        self.size = (width, height)

    def draw(self, layout: FigureLayout) -> None:
        for index, panel in enumerate(self._panels):
            row, column = divmod(index, self._column_count)
            panel.width = self._widths[column]
            layout.add_panel(panel, self._lefts[column], self._tops[row])


def draw_grid(
    panels: Sequence[Panel],
    column_count: int = 0,
    legend: Sequence[LegendEntry] = (),
    note: str = "",
    advice: str = "",
) -> Figure:
    """Draw `panels` in rows. With no panels, the `note` says why. `advice` ends the error of a large plot."""
    check_panel_count(len(panels), advice)
    if (axes := get_options().ax) is not None and len(panels) == 1:
        with decorate_axes(axes, legend, note) as zoom:
            MeasuredPanel(panels[0]).draw(axes, zoom, has_measured_size=False)
        return get_root_figure(axes)
    column_count = column_count or (2 if len(panels) == 4 else max(3, math.isqrt(len(panels))))
    alternatives: list[Arrange] = [partial(_Grid, panels, count) for count in range(column_count, 0, -1)]
    if len(panels) <= _MAX_PAGE_PANELS:
        alternatives = sort_by_page_fit(alternatives)
        if exceeds_page_height(alternatives[0]):
            narrow_grids: list[Arrange] = [
                partial(_Grid, [panel.narrow(stretch) for panel in panels], column_count)
                for stretch in _NARROW_STRETCHES
            ]
            height = alternatives[0]((1, 1)).size[1]
            shorter_grids = [arrange for arrange in narrow_grids if arrange((1, 1)).size[1] < height]
            alternatives = sort_by_page_fit([*shorter_grids, *alternatives])
    return render(alternatives, legend, note, advice)


def _position_tracks(tracks: list[list[tuple[float, float, float]]]) -> tuple[np.ndarray, np.ndarray, float]:
    """Return where the panels of each row or column start, their length, and the length of all."""
    before, length, after = np.reshape([np.max(track, axis=0) for track in tracks], (-1, 3)).T
    ends = (before + length + after + _GAP).cumsum() - _GAP
    return ends - after - length, length, ends.max(initial=0)
