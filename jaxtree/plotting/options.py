"""The options that every plot takes. They hold for the duration of one call of `plot`."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxtree.data.arguments import check_number
from jaxtree.data.columns import Variable
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.term_labels import add_term_labels

FIGURE_OPTIONS = ("ax", "figsize", "fontsize", "title", "labels")
MAX_INCHES = 200  # the largest page of a PDF
POINTS_PER_INCH = 72


class FigureOptions(NamedTuple):
    ax: Axes | None = None
    size: tuple[float, float] | None = None  # in points: `figsize`, or the size of `ax`
    fontsize: float | None = None
    title: str = ""
    names: DisplayNames = DisplayNames()


_options: ContextVar[FigureOptions] = ContextVar("jaxtree_figure_options")


def get_options() -> FigureOptions:
    """Return the options of the plot that is being drawn."""
    return _options.get(FigureOptions())


def get_root_figure(host: Figure | Axes) -> Figure:
    """Return the figure that holds `host`, even through subfigures."""
    figure = host.get_figure(root=True)
    assert isinstance(figure, Figure)
    return figure


def get_names() -> DisplayNames:
    """Return the names that `labels=` gives to variables and levels."""
    return get_options().names


@contextmanager
def apply_options(options: Mapping[str, object], variables: Iterable[Variable] = ()) -> Generator[None]:
    """Check the `FIGURE_OPTIONS` among `options`, and apply them inside the block.

    Those `variables` that are computed terms get labels in words.
    """
    ax, figsize, fontsize, title, labels = map(options.get, FIGURE_OPTIONS)
    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(f"ax= must be one matplotlib Axes, not a {type(ax).__name__}")
    if title is not None and not isinstance(title, str):
        raise TypeError(f"title={title!r} must be text")
    fontsize = None if fontsize is None else check_number("fontsize", fontsize, 1, 100)
    names = add_term_labels(DisplayNames(labels), variables)  # pyrefly: ignore[bad-argument-type]
    token = _options.set(FigureOptions(ax, _get_size(ax, figsize), fontsize, title or "", names))
    try:
        yield
    finally:
        _options.reset(token)


def _get_size(ax: Axes | None, figsize: object) -> tuple[float, float] | None:
    if ax is not None:
        if figsize is not None:
            raise ValueError("figsize= does not go with ax=, which has a size; give one of them")
        width, height = np.array(ax.bbox.size) * POINTS_PER_INCH / ax.figure.dpi
        return width, height
    if figsize is None:
        return None
    inches = np.asarray(figsize, object)
    if inches.shape != (2,):
        raise ValueError(f"figsize={figsize!r} must be a width and a height in inches, such as (7, 5)")
    width, height = (POINTS_PER_INCH * check_number("figsize", length, 0.5, MAX_INCHES) for length in inches)
    return width, height
