"""A figure of a measured size, on which artists are placed in points from the top left corner."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D

from jaxtree.data.user_warnings import warn_user
from jaxtree.plotting.options import MAX_INCHES, POINTS_PER_INCH, get_options, get_root_figure
from jaxtree.plotting.panel import MeasuredPanel
from jaxtree.plotting.style import GREY, LegendEntry, get_rc_params
from jaxtree.plotting.text import SIZE, SMALL, measure_height, measure_width, wrap_text

MAX_PANELS = 400
_MARGIN = 8.0
_PAGE_WIDTH = 7 * POINTS_PER_INCH - 2 * _MARGIN
_PAGE_HEIGHT = 9 * POINTS_PER_INCH - 2 * _MARGIN
_DPI = 150
_TITLE_SIZE = 1.2 * SIZE
_MIN_FONTSIZE = 5.0
_MIN_NOTE_WIDTH = 170.0
_STRETCH_RANGE = (0.6, 8.0)  # of a panel's natural size
_BISECTION_COUNT = 7


class Arrangement(Protocol):
    """Measured content, which can draw itself on a layout."""

    @property
    def size(self) -> tuple[float, float]: ...

    def draw(self, layout: "FigureLayout") -> None: ...


# Takes the factors by which to stretch the width and the height of the panels.
type Arrange = Callable[[tuple[float, float]], Arrangement]


class FixedFigure(Figure):
    """A figure that keeps its layout, and that a notebook shows once."""

    def get_layout_engine(self) -> None:
        """Saving would otherwise apply the engine that the user's rcParams name."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        # It is being shown as a cell's value; if it stayed open, the end of the cell would show it again.
        if "inline" in matplotlib.get_backend():
            pyplot.close(self)
        return {}


class FigureLayout:
    """Draws on a figure, or inside an axes, whose `size` and content's `origin` are in unzoomed points."""

    def __init__(self, host: Figure | Axes, size: np.ndarray, origin: np.ndarray, zoom: float) -> None:
        self._host = host
        self._zoom = zoom
        self._to_fractions = (
            Affine2D().translate(origin[0], origin[1] - size[1]).scale(1 / size[0], -1 / size[1])
        )
        self.points = self._to_fractions + (host.transAxes if isinstance(host, Axes) else host.transFigure)

    def add_panel(self, panel: MeasuredPanel, left: float, top: float) -> None:
        corners = [(left, top + panel.height), (left + panel.width, top)]
        (x0, y0), (x1, y1) = self._to_fractions.transform(corners)
        bounds = (x0, y0, x1 - x0, y1 - y0)
        axes = self._host.inset_axes(bounds) if isinstance(self._host, Axes) else self._host.add_axes(bounds)
        panel.draw(axes, self._zoom)

    def add_text(self, x: float, y: float, text: str, size: float = SIZE, **style: Any) -> None:
        """Add `text`, by default centred on the point."""
        style.setdefault("ha", "center")
        style.setdefault("va", "center")
        self._host.text(x, y, text, transform=self.points, size=size * self._zoom, **style)

    def add_artist(self, artist: Artist) -> None:
        artist.set(transform=self.points, clip_on=False)
        self._host.add_artist(artist)


class _Frame(NamedTuple):
    """Content, with a title above it, and a legend and a note below it."""

    content: Arrangement
    title: str
    legend_labels: list[str]
    legend_column_count: int
    note: str
    width: float
    heights: tuple[float, float, float, float]  # of the title, the content, the legend and the note

    @property
    def size(self) -> np.ndarray:
        return np.array([self.width, sum(self.heights)]) + 2 * _MARGIN


def check_panel_count(panel_count: int, advice: str) -> None:
    if panel_count > MAX_PANELS:
        raise ValueError(
            f"the plot would have {panel_count:,} panels; the limit is {MAX_PANELS}. {advice}".strip()
        )


def _get_available_size() -> np.ndarray | None:
    """Return the size that `figsize=` or `ax=` leaves, in unzoomed points."""
    size = get_options().size
    return None if size is None else np.array(size) / _get_requested_zoom()


def widen_to_page(arrange: Arrange) -> Arrange:
    """Unless a size was given, widen the panels up to twofold, as far as a page of 7 inches allows."""
    if get_options().size:
        return arrange
    natural_width = arrange((1, 1)).size[0]
    spare_width = _PAGE_WIDTH / _get_requested_zoom() - 2 * _MARGIN - natural_width
    if spare_width <= 0:
        return arrange
    added_width = arrange((2, 1)).size[0] - natural_width
    factor = 1 + spare_width / max(added_width, spare_width)
    return lambda stretch: arrange((factor * stretch[0], stretch[1]))


def sort_by_page_fit(alternatives: list[Arrange]) -> list[Arrange]:
    """Unless a size was given, put first those that fit a page of 7 inches, and then the narrower ones."""
    if get_options().size:
        return alternatives
    return sorted(
        alternatives, key=lambda arrange: max(arrange((1, 1)).size[0] * _get_requested_zoom(), _PAGE_WIDTH)
    )


def exceeds_page_height(arrange: Arrange) -> bool:
    """Return whether no size was given and the arrangement is taller than a page of 9 inches."""
    return not get_options().size and arrange((1, 1)).size[1] * _get_requested_zoom() > _PAGE_HEIGHT


def render(alternatives: Sequence[Arrange], legend: Sequence[LegendEntry], note: str, advice: str) -> Figure:
    """Draw the first of the `alternatives` that fits the available size, or else the nearest."""
    options = get_options()
    zoom = _get_requested_zoom()
    available = _get_available_size()
    if available is None:
        frame = _measure_frame(alternatives[0]((1, 1)), legend, note, 0)
        size = frame.size
        if size.max() * zoom > POINTS_PER_INCH * MAX_INCHES:
            width, height = size * zoom / POINTS_PER_INCH
            raise ValueError(
                f"the plot would be {width:,.0f} by {height:,.0f} inches; the limit is "
                f"{MAX_INCHES}. {advice}".strip()
            )
    else:
        frame, reduction = _fit_frame(alternatives, legend, note, available)
        zoom *= reduction
        size = available / reduction
        if reduction < 1 and (options.fontsize or zoom * SIZE < _MIN_FONTSIZE):
            warn_user(
                f"the plot fits its size only with fontsize={zoom * SIZE:.1f}; give it a larger size. "
                f"{advice}".strip()
            )
    # Created outside the context: a first figure sets up the backend, which the context would undo.
    host = options.ax or pyplot.figure(
        figsize=tuple(np.array(options.size or size * zoom) / POINTS_PER_INCH),
        dpi=_DPI,
        facecolor="white",
        layout="none",
        FigureClass=FixedFigure,
    )
    with matplotlib.rc_context(get_rc_params(zoom)):
        _draw_frame(host, frame, legend, size, zoom)
    return get_root_figure(host)


@contextmanager
def decorate_axes(axes: Axes, legend: Sequence[LegendEntry], note: str) -> Generator[float]:
    """Yield the zoom for a single panel that is drawn on the user's `axes`, and then add its legend."""
    zoom = _get_requested_zoom()
    with matplotlib.rc_context(get_rc_params(zoom)):
        yield zoom
        axes.set_title(get_options().title or axes.get_title())
        if legend:
            _add_legend(axes, legend, [entry.label for entry in legend], fontsize=SMALL * zoom)
        if note:
            axes.annotate(
                note,
                (0.5, 0),
                (0, -4),
                axes.xaxis.label,
                "offset points",
                ha="center",
                va="top",
                size=SMALL * zoom,
                color=GREY,
            )


def _get_requested_zoom() -> float:
    return (get_options().fontsize or SIZE) / SIZE


def _measure_frame(
    content: Arrangement, legend: Sequence[LegendEntry], note: str, min_width: float
) -> _Frame:
    content_width, content_height = content.size
    text_width = max(content_width, min_width - 2 * _MARGIN, _MIN_NOTE_WIDTH * (not min_width))
    labels = [wrap_text(entry.label, _MIN_NOTE_WIDTH, SMALL) for entry in legend]
    entry_width = max((measure_width(label, SMALL) + 5 * SMALL for label in labels), default=1)
    row_count = math.ceil(len(legend) / max(text_width // entry_width, 1))
    column_count = math.ceil(len(legend) / max(row_count, 1))
    legend_height = sum(sorted(measure_height(label, SMALL) + 4 for label in labels)[-row_count:])
    # The title of a user's axes lies outside it.
    title = "" if get_options().ax else wrap_text(get_options().title, text_width, _TITLE_SIZE, bold=True)
    note = wrap_text(note, text_width, SMALL)
    width = max(
        content_width,
        column_count * entry_width,
        measure_width(note, SMALL),
        measure_width(title, _TITLE_SIZE, bold=True),
    )
    heights = (
        measure_height(title, _TITLE_SIZE) + _MARGIN * bool(title),
        content_height,
        legend_height + _MARGIN * bool(legend),
        measure_height(note, SMALL) + _MARGIN * bool(note),
    )
    return _Frame(content, title, labels, column_count, note, width, heights)


def _fit_frame(
    alternatives: Sequence[Arrange], legend: Sequence[LegendEntry], note: str, available: np.ndarray
) -> tuple[_Frame, float]:
    """Return a frame whose panels fill the `available` size, and the factor by which it must then shrink."""

    def measure(arrange: Arrange, stretch: np.ndarray) -> _Frame:
        return _measure_frame(arrange((stretch[0], stretch[1])), legend, note, available[0])

    def get_reduction(arrange: Arrange, stretch: float) -> float:
        return min(1, *(available / measure(arrange, np.full(2, stretch)).size * (1 + 1e-9)))

    arrange = max(alternatives, key=lambda a: (get_reduction(a, _STRETCH_RANGE[0]), get_reduction(a, 1)))
    reduction = get_reduction(arrange, _STRETCH_RANGE[0])
    low, high = np.full((2, 2), _STRETCH_RANGE).T.copy()
    frame = measure(arrange, low)
    for _ in range(_BISECTION_COUNT):
        middle = np.sqrt(low * high)
        candidate = measure(arrange, middle)
        is_within_size = candidate.size * reduction <= available * (1 + 1e-8)
        frame = candidate if is_within_size.all() else frame
        low = np.where(is_within_size, middle, low)
        high = np.where(is_within_size, high, middle)
    # The width affects the height, through the wrapping of text.
    candidate = measure(arrange, low)
    return candidate if (candidate.size * reduction <= available * (1 + 1e-8)).all() else frame, reduction


def _draw_frame(
    host: Figure | Axes, frame: _Frame, legend: Sequence[LegendEntry], size: np.ndarray, zoom: float
) -> None:
    content_width, content_height = frame.content.size
    title_height, _, legend_height, note_height = frame.heights
    top = (size[1] - sum(frame.heights)) / 2
    layout = FigureLayout(host, size, np.array([(size[0] - content_width) / 2, top + title_height]), zoom)
    if isinstance(host, Axes):
        host.set_axis_off()
        host.set_title(get_options().title or host.get_title())
    elif frame.title:
        host.suptitle(frame.title, y=1 - top / size[1], size=_TITLE_SIZE * zoom, weight="bold")
    frame.content.draw(layout)
    if legend:
        anchor = (0.5, 1 - (top + title_height + content_height + 4 + legend_height / 2) / size[1])
        _add_legend(
            host,
            legend,
            frame.legend_labels,
            loc="center",
            bbox_to_anchor=anchor,
            ncols=frame.legend_column_count,
            fontsize=SMALL * zoom,
        )
    if frame.note:
        middle = content_height + legend_height + (note_height + _MARGIN) / 2
        layout.add_text(content_width / 2, middle, frame.note, SMALL, color=GREY)


def _add_legend(
    host: Figure | Axes, entries: Sequence[LegendEntry], labels: list[str], **options: Any
) -> None:
    handles = [Line2D([], [], **entry.style) for entry in entries]
    # matplotlib would leave out a label that starts with an underscore.
    legend = host.legend(handles, ["?"] * len(entries), frameon=False, borderpad=0, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
