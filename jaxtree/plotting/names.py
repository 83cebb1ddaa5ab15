"""Levels and coefficients in words, with the names that `labels=` gives."""

from collections.abc import Hashable, Iterable

from jaxtree.formula.model_matrix import Regressor
from jaxtree.inference.terms import join_interaction
from jaxtree.plotting.options import get_names
from jaxtree.tree.term_labels import describe_expression


def describe_levels(variables: Iterable[str], levels: Iterable[Hashable]) -> str:
    """Return a level of each of the `variables`, as in "n = 50, arm = B"."""
    names = get_names()
    pairs = zip(variables, levels, strict=True)
    return ", ".join(f"{names.get_name(name)} = {names.get_level(name, level)}" for name, level in pairs)


def format_levels(variable: str, levels: Iterable[Hashable]) -> str:
    """Return the `levels` of one `variable` as a list."""
    return ", ".join(get_names().get_level(variable, level) for level in levels) or "(none)"


def describe_regressor(regressor: Regressor) -> str:
    """Return "arm: B" for "armB". A result that has its design uses `describe_coefficients` instead."""
    names = get_names()
    if not regressor.term:
        return "Intercept"
    columns = regressor.name.split(":", len(regressor.term) - 1)
    if len(columns) != len(regressor.term):
        return names.get_name(regressor.name)
    labels = []
    for expression, column in zip(regressor.term, columns, strict=True):
        if not column.startswith(str(expression)):
            return names.get_name(regressor.name)
        label = describe_expression(expression, names)
        if level := column.removeprefix(str(expression)):
            label += f": {names.get_level(next(expression.names(), label), level)}"
        labels.append(label)
    return join_interaction(labels)
