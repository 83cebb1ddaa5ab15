"""Sizes, values and cuts as text."""

import re

import numpy as np
import pandas as pd

from jaxtree.data.columns import Variable

_MIDNIGHT = re.compile(r" \+?00:00:00([-+][\d:]+)?$")


def format_fixed(value: float, decimals: int) -> str:
    """Format `value` with fixed `decimals`, or with three significant digits if it is tiny or huge."""
    return f"{value:.{decimals}f}" if value == 0 or 10.0**-decimals <= abs(value) < 1e15 else f"{value:.3g}"


def format_size(weight: float, is_mean_count: bool = False) -> str:
    """Format a node's size as partykit does: "n = 20", or "w = 20.2" for a fractional `weight`.

    A size that `is_mean_count`, over imputations, is "n = 20.2".
    """
    symbol = "w" if weight % 1 and not is_mean_count else "n"
    return f"{symbol} = {format_fixed(weight, 1 if weight % 1 else 0)}"


def format_cut(variable: Variable, value: float) -> str:
    """Decode and format `value`. A whole number has no decimals, and a midnight no time of day."""
    if variable.kind == "numeric":
        return str(int(value) if value.is_integer() and abs(value) < 1e15 else float(value))
    decoded = variable.levels[int(value)] if variable.categorical else variable.decode(np.array([value]))[0]
    return (
        _MIDNIGHT.sub("", str(decoded)) if isinstance(decoded, pd.Timestamp | pd.Timedelta) else str(decoded)
    )
