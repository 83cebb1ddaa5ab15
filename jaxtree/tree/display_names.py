"""The names of variables and levels in tables, reports and plots."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from jaxtree.data.columns import Variable
from jaxtree.tree.text import format_cut

# Keys are variables' names, levels, or pairs of a variable's name and one of its levels.
type Labels = Mapping[Hashable, object]


class DisplayNames:
    """Applies the `labels=` option."""

    def __init__(self, labels: Labels | None = None) -> None:
        if labels is not None and not isinstance(labels, Mapping):
            raise TypeError(f"labels={labels!r} must be a dict, as in {{'bmi': 'Body mass index'}}")
        self._labels: dict[Hashable, object] = {}
        for key, label in (labels or {}).items():
            if isinstance(label, Mapping):
                self._labels |= {(key, level): text for level, text in label.items()}
            else:
                self._labels[key] = label

    def with_defaults(self, labels: Labels) -> "DisplayNames":
        """Return these names, with `labels` for the keys that they lack."""
        return DisplayNames({**labels, **self._labels})

    def has_label(self, name: str) -> bool:
        return name in self._labels

    def get_name(self, name: str) -> str:
        """Return the label of the variable `name`."""
        return str(self._labels.get(name, name))

    def get_level(self, name: str, level: Hashable) -> str:
        """Return the label of a `level` of the variable `name`. A whole number has no decimals."""
        for key in ((name, level), level):
            if key in self._labels:
                return str(self._labels[key])
        if isinstance(level, float | np.floating):
            return format_cut(Variable(name), float(level)) if float(level).is_integer() else f"{level:.7g}"
        if isinstance(level, pd.Timestamp | pd.Timedelta):
            return format_cut(Variable(name, "nominal", (level,)), 0)
        return str(level)

    def get_value(self, variable: Variable, value: float) -> str:
        """Return the label of an encoded `value`: a level, or a cut."""
        if variable.categorical:
            return self.get_level(variable.name, variable.levels[int(value)])
        return format_cut(variable, value)
