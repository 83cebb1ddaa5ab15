"""Each leaf's rule, in the syntax of `DataFrame.query` and in words."""

import keyword
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtree.data.columns import Variable
from jaxtree.data.number_format import join_words
from jaxtree.tree.branches import has_values, takes_missing
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.nodes import Nodes
from jaxtree.tree.rounding import shorten_node_cuts
from jaxtree.tree.splits import LEFT, RIGHT
from jaxtree.tree.tables import get_side_codes
from jaxtree.tree.term_labels import add_term_labels, get_expression, parse_condition
from jaxtree.tree.text import format_cut


class _Constraint(NamedTuple):
    """The values of one variable that the splits on a path allow."""

    variable: Variable
    codes: np.ndarray | None = None  # of a factor
    low: float = -math.inf  # of any other variable, the interval (low, high]
    high: float = math.inf
    allows_missing: bool = True
    allows_values: bool = True


def build_queries(nodes: Nodes, predictors: Sequence[Variable]) -> list[str]:
    """Return each leaf's rule in the syntax of `DataFrame.query`; empty if the tree is only a root."""
    return [" & ".join(map(_build_query, path)) for path in _collect_constraints(nodes, predictors)]


def describe_leaves(nodes: Nodes, predictors: Sequence[Variable], names: DisplayNames) -> list[str]:
    """Return each leaf's rule in words."""
    rules = []
    for path in _collect_constraints(shorten_node_cuts(nodes, predictors), predictors):
        rules.append("; ".join(_describe_constraint(constraint, names) for constraint in path) or "all rows")
    return rules


def _collect_constraints(nodes: Nodes, predictors: Sequence[Variable]) -> list[list[_Constraint]]:
    """Return each leaf's constraints, with those on one variable merged."""
    paths: list[dict[int, _Constraint]] = [{}]
    for child, node in list(enumerate(nodes.get_parents()))[1:]:
        index = nodes.splits.variable[node]
        constraint = paths[node].get(index, _Constraint(predictors[index]))
        paths.append(paths[node] | {index: _narrow_constraint(constraint, nodes, node, child)})
    return [list(paths[leaf].values()) for leaf in np.flatnonzero(nodes.size == 1)]


def _narrow_constraint(constraint: _Constraint, nodes: Nodes, node: int, child: int) -> _Constraint:
    variable = constraint.variable
    side = LEFT if child == node + 1 else RIGHT
    allows_missing = constraint.allows_missing and takes_missing(variable, nodes, node, child)
    constraint = constraint._replace(allows_missing=allows_missing)
    if not has_values(variable, nodes.splits, node, side):
        return constraint._replace(allows_values=False)
    if variable.categorical:
        codes = get_side_codes(variable, nodes.splits, node, side)
        return constraint._replace(
            codes=codes if constraint.codes is None else np.intersect1d(codes, constraint.codes)
        )
    cut = nodes.splits.cut[node]
    if side == RIGHT:
        return constraint._replace(low=cut)
    return constraint._replace(high=min(cut, constraint.high))


def _describe_constraint(constraint: _Constraint, names: DisplayNames) -> str:
    variable = constraint.variable
    expression = get_expression(variable)
    condition = expression and not names.has_label(variable.name) and parse_condition(expression, names)
    names = add_term_labels(names, [variable])
    name = condition.subject if condition else names.get_name(variable.name)
    if not constraint.allows_values:
        return f"{name} is missing"
    if condition and constraint.codes is not None:
        if len(constraint.codes) > 1:
            return f"{name} is not missing"
        is_true = variable.levels[constraint.codes[0]]
        predicate = condition.true_predicate if is_true else condition.false_predicate
        return f"{name} is {predicate}" + ", or missing" * constraint.allows_missing
    if constraint.codes is not None:
        levels = [names.get_value(variable, code) for code in constraint.codes]
        return f"{name} is {join_words(levels + ['missing'] * constraint.allows_missing, 'or')}"
    words = ("after", "no later than") if variable.kind == "date" else ("above", "at most")
    bounds = zip(words, (constraint.low, constraint.high), strict=True)
    limits = [f"{word} {format_cut(variable, cut)}" for word, cut in bounds if math.isfinite(cut)]
    if not limits:
        return f"{name} is not missing"
    separator = "," if len(limits) > 1 else ""
    return f"{name} is {' and '.join(limits)}" + f"{separator} or missing" * constraint.allows_missing


def _build_query(constraint: _Constraint) -> str:
    name = constraint.variable.name
    if not name.isidentifier() or keyword.iskeyword(name):
        name = "`" + name.replace("`", "``") + "`"
    if not constraint.allows_values:
        return f"{name}.isna()"
    query = _build_value_query(constraint, name)
    return f"({query} | {name}.isna())" if constraint.allows_missing else query


def _build_value_query(constraint: _Constraint, name: str) -> str:
    variable = constraint.variable
    if constraint.codes is not None:
        levels = [variable.levels[code] for code in constraint.codes]
        levels += [spelling for spelling, _ in variable.get_aliases(levels)]
        if all(map(_has_literal, levels)):
            return f"{name} in {levels}"
        if isinstance(levels[0], pd.Timestamp | pd.Timedelta):  # or pandas picks one format per column
            name += ".astype('object')"
        return f"{name}.astype('str') in {list(map(str, levels))}"
    bounds = ((">", constraint.low), ("<=", constraint.high))
    conditions = [
        f"{name} {sign} {_format_bound(variable, cut)}" for sign, cut in bounds if math.isfinite(cut)
    ]
    return " & ".join(conditions) or f"{name}.notna()"


def _has_literal(level: object) -> bool:
    return math.isfinite(level) if isinstance(level, float) else isinstance(level, str | bytes | int)


def _format_bound(variable: Variable, cut: float) -> str:
    """A time with a time zone keeps its offset even at midnight, so that the rule holds in any zone."""
    if variable.kind == "numeric":
        return format_cut(variable, cut)
    return repr(str(variable.decode(np.array([cut]))[0]) if variable.timezone else format_cut(variable, cut))
