"""Passive imputation: columns that are computed from others, and follow their imputations."""

import graphlib
from collections.abc import Callable, Collection, Mapping

import numpy as np

from jaxtree.data.columns import Column, Variable, get_numbers
from jaxtree.data.frames import require_column
from jaxtree.formula.evaluation import evaluate, learn_column
from jaxtree.formula.expressions import Expression, parse_expression
from jaxtree.ops.backend import AnyArray

DerivedColumns = dict[str, Expression]  # each follows the derived columns that it reads


def parse_derived(derived: Mapping[str, str] | None, columns: Collection[str]) -> DerivedColumns:
    """Parse the option `derived=` for data with these `columns`."""
    if derived is None:
        return {}
    if not isinstance(derived, Mapping) or not all(isinstance(text, str) for text in derived.values()):
        raise TypeError(
            f"derived={derived!r} must map column names to text, as in {{'bmi': 'weight / height^2'}}"
        )
    expressions = {str(name): parse_expression(text, columns) for name, text in derived.items()}
    inputs = {name: list(expression.names()) for name, expression in expressions.items()}
    for name, names in inputs.items():
        if not names:
            raise ValueError(f"derived[{name!r}]={str(expressions[name])!r} names no column")
        for input_name in names:
            require_column(input_name, [*columns, *expressions])
    try:
        order = list(graphlib.TopologicalSorter(inputs).static_order())
    except graphlib.CycleError as error:
        cycle = " from ".join(map(repr, error.args[1]))
        raise ValueError(f"derived= computes {cycle}; leave one of them to be imputed") from None
    return {name: expressions[name] for name in order if name in expressions}


def get_inputs(derived: DerivedColumns, name: str) -> set[str]:
    """The columns from which column `name` is computed, directly or through other derived columns."""
    direct = set(derived[name].names()) if name in derived else set()
    return direct.union(*(get_inputs(derived, input_name) for input_name in direct))


def _to_input_column(variable: Variable, values: AnyArray) -> Column:
    """A factor keeps its levels, so that an expression can compare it with one. A boolean is 0 or 1."""
    if variable.categorical and not variable.boolean:
        return Column(variable, np.round(values))  # a chain standardises the codes of a long ordered factor
    return Column(Variable(variable.name), get_numbers(Column(variable, values)))


def check_derived(expression: Expression, columns: Mapping[str, Column], lengths: np.ndarray) -> None:
    """Raise if `expression` reads a date, names an unknown level, or does not give numbers."""
    inputs = {name: _to_input_column(*columns[name]) for name in expression.names()}
    get_numbers(learn_column(expression, inputs.__getitem__, lengths))


def compute_derived(
    expression: Expression, columns: Mapping[str, Column], read_values: Callable[[str], np.ndarray]
) -> np.ndarray:
    """Evaluate `expression` on arrays of one shape, encoded as `columns`. An undefined result is infinite."""
    column = evaluate(expression, lambda name: _to_input_column(columns[name].variable, read_values(name)))
    return np.asarray(get_numbers(column), float)
