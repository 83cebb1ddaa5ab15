"""A panel, and the space that its text needs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxtree.plotting.scales import Scale
from jaxtree.plotting.style import GREY, Style
from jaxtree.plotting.text import SIZE, SMALL, measure_height, measure_width, wrap_text

LARGE = (190.0, 140.0)  # a panel by itself
_ROW_SIZE = (96.0, 30.0)  # a panel in a row of a horizontal tree
_TICK = 4.5  # a tick and its padding
_LABEL_WRAP_WIDTH = 150.0
_FOOTER_HEIGHT = 11.0


class Footer(NamedTuple):
    """A row of numbers below a panel, one for each tick of x."""

    title: str
    cells: Sequence[str]


class Panel(NamedTuple):
    x: Scale
    y: Scale
    draw: Callable[[Axes], object]
    size: tuple[float, float] = LARGE  # the minimum; it grows to hold its labels
    title: str = ""
    remarks: Sequence[str] = ()  # at the right, one for each tick of y
    footer: Footer | None = None
    draw_transposed: Callable[[Axes], object] | None = None  # draws the same with the axes swapped

    def stretch(self, factors: tuple[float, float]) -> "Panel":
        return self._replace(size=(self.size[0] * factors[0], self.size[1] * factors[1]))

    def narrow(self, factor: float) -> "Panel":
        """Return the panel with its width multiplied by `factor`, and at most three numeric x ticks."""
        step = 1 if self.x.categorical or self.footer else max(-(-len(self.x.ticks) // 3), 1)
        x = self.x._replace(ticks=self.x.ticks[::step], labels=self.x.labels[::step])
        return self._replace(x=x).stretch((factor, 1))

    def flatten(self) -> "Panel":
        """Return a low, wide version of the panel."""
        if self.draw_transposed is None:
            step = -(-len(self.y.ticks) // 3) if not self.y.categorical else 1
            y = self.y._replace(ticks=self.y.ticks[::step], labels=self.y.labels[::step])
            return self._replace(y=y, size=(max(self.size[0], _ROW_SIZE[0]), _ROW_SIZE[1]))
        step = 1 + (len(self.y.ticks) > 4)
        x = self.y._replace(ticks=self.y.ticks[::step], labels=self.y.labels[::step])
        y = self.x._replace(low=self.x.high, high=self.x.low)
        return Panel(x, y, self.draw_transposed, (_ROW_SIZE[0], max(20.0, 10.0 * len(y.ticks))))


class MeasuredPanel:
    """A panel with its text wrapped and measured: its `width` and `height`, and its four margins."""

    def __init__(
        self, panel: Panel, *, x_labels: bool = True, y_labels: bool = True, y_title: bool = True
    ) -> None:
        self.panel = panel
        self._shows_x = x_labels
        self._shows_y = y_labels
        x = panel.x
        y = panel.y
        self._x_labels, self._is_upright = _wrap_x_labels(x, panel.size[0])
        self._y_labels = [wrap_text(label, _LABEL_WRAP_WIDTH, SMALL) for label in y.labels]
        x_along, x_across = _measure_labels(self._x_labels)[:: 1 if self._is_upright else -1]
        if panel.footer:
            x_along = np.maximum(x_along, _measure_labels(panel.footer.cells)[0])
        y_across, y_along = _measure_labels(self._y_labels)
        self.width = max(panel.size[0], _get_min_length(x, x_along + (5 if self._is_upright else 2)))
        self.height = max(panel.size[1], _get_min_length(y, y_along + 1))
        self._x_title = wrap_text(x.title, self.width)
        self._y_title = wrap_text(y.title, self.height)
        self._title = wrap_text(panel.title, self.width, bold=True)
        self.width = max(self.width, measure_width(self._x_title), measure_width(self._title, bold=True))
        self.height = max(self.height, measure_width(self._y_title))
        self._x_title = self._x_title if x_labels else ""
        self._y_title = self._y_title if y_title else ""
        self._left_overhang, right = _get_overhang(x, x_along, self.width)
        bottom, top = _get_overhang(y, y_along, self.height)
        self.y_offset = _TICK + y_across.max(initial=0) * y_labels
        self._footer_top = max(
            bottom, _TICK + x_across.max(initial=0) * x_labels + _get_title_height(self._x_title)
        )
        self._footer_inset = self._left_overhang + 3
        self.bottom = self._footer_top + _FOOTER_HEIGHT * bool(panel.footer)
        self.right = max([right, *(measure_width(remark, SMALL) + 6 for remark in panel.remarks)])
        self.top = max(top, measure_height(self._title) + 5 * bool(self._title))

    @property
    def left(self) -> float:
        footer = self.panel.footer
        footer_width = (
            self._footer_inset + measure_width(footer.title, SMALL) if footer and self._shows_y else 0
        )
        return max(self._left_overhang, self.y_offset + _get_title_height(self._y_title), footer_width)

    def draw(self, axes: Axes, zoom: float, has_measured_size: bool = True) -> None:
        """Draw on `axes`, which has the measured size if `has_measured_size`. `zoom` scales the text."""
        x = self.panel.x
        y = self.panel.y
        earlier_texts = set(axes.texts)
        axes.set_autoscale_on(False)
        if x.logarithmic:
            axes.set_xscale("log")
            axes.minorticks_off()
        style = {"size": SMALL * zoom, "parse_math": False, "usetex": False}
        x_labels = self._x_labels if self._shows_x else [""] * len(x.ticks)
        axes.set_xticks(x.ticks, x_labels, rotation=0 if self._is_upright else 90, **style)
        axes.set_yticks(y.ticks, self._y_labels if self._shows_y else [""] * len(y.ticks), **style)
        axes.set(xlim=x[:2], ylim=y[:2])
        style["size"] = SIZE * zoom
        axes.set_xlabel(self._x_title, **style)
        axes.set_ylabel(self._y_title, **style)
        axes.set_title(self._title, **style)
        if has_measured_size:
            axes.yaxis.set_label_coords(-(self.y_offset + 3) / self.width, 0.5)
        if not (x.categorical and y.categorical):
            axes.grid(True, axis="x" if y.categorical else "y")
        for position, remark in zip(y.ticks, self.panel.remarks, strict=False):
            transform = axes.get_yaxis_transform()
            axes.text(
                1 + 6 / self.width, position, remark, transform=transform, va="center", size=SMALL, color=GREY
            )
        if self.panel.footer:
            self._draw_footer(axes, self.panel.footer)
        self.panel.draw(axes)
        for text in set(axes.texts) - earlier_texts:
            text.set_fontsize(text.get_fontproperties().get_size_in_points() * zoom)

    def _draw_footer(self, axes: Axes, footer: Footer) -> None:
        y = -(self._footer_top + _FOOTER_HEIGHT / 2 + 1) / self.height
        style: Style = {"va": "center", "size": SMALL, "color": GREY}
        for position, cell in zip(self.panel.x.ticks, footer.cells, strict=True):
            axes.text(
                position, y, cell, transform=axes.get_xaxis_transform(), ha="center", gid="footer", **style
            )
        if self._shows_y:
            axes.text(
                -self._footer_inset / self.width,
                y,
                footer.title,
                transform=axes.transAxes,
                ha="right",
                **style,
            )


def align_titles(column: Sequence[MeasuredPanel]) -> None:
    """Align the y titles of the panels in one `column`."""
    offset = max((measured.y_offset for measured in column if measured.panel.y.title), default=0)
    for measured in column:
        measured.y_offset = max(measured.y_offset, offset) if measured.panel.y.title else measured.y_offset


def _wrap_x_labels(scale: Scale, length: float) -> tuple[list[str], bool]:
    """The labels, and whether they stay upright. Categories that would widen the panel are rotated."""
    if not scale.categorical or not scale.labels:
        return scale.labels, True
    labels = [wrap_text(label, max(length / len(scale.labels) - 5, 40), SMALL) for label in scale.labels]
    widths, heights = _measure_labels(labels)
    max_length = max(1.3 * length, 100 if len(labels) > 2 else 150)
    if _get_min_length(scale, widths + 5) <= max_length and heights.max() < 40:
        return labels, True
    return [wrap_text(label, _LABEL_WRAP_WIDTH, SMALL) for label in scale.labels], False


def _measure_labels(labels: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    widths = np.array([measure_width(label, SMALL) for label in labels])
    heights = np.array([measure_height(label, SMALL) for label in labels])
    return widths, heights


def _get_tick_fractions(scale: Scale) -> np.ndarray:
    transform = np.log if scale.logarithmic else np.asarray
    return (transform(scale.ticks) - transform(scale.low)) / (transform(scale.high) - transform(scale.low))


def _get_min_length(scale: Scale, extents: np.ndarray) -> float:
    """The shortest axis on which neighbouring labels do not touch."""
    return ((extents[1:] + extents[:-1]) / 2 / abs(np.diff(_get_tick_fractions(scale)))).max(initial=0)


def _get_overhang(scale: Scale, extents: np.ndarray, length: float) -> tuple[float, float]:
    """Return how far the labels extend past the two ends of the axis."""
    position = _get_tick_fractions(scale) * length
    return (extents / 2 - position).max(initial=0), (extents / 2 + position - length).max(initial=0)


def _get_title_height(title: str) -> float:
    return measure_height(title) + 3 * bool(title)
