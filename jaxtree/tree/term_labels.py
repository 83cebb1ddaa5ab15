"""The computed terms of a formula in words: "age at least 65", not "I(age >= 65)"."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxtree.data.columns import Variable
from jaxtree.data.number_format import join_words
from jaxtree.formula.evaluation import ComputedTerm
from jaxtree.formula.expressions import COMPARISONS, Expression
from jaxtree.formula.signatures import Arguments, get_constants
from jaxtree.tree.display_names import DisplayNames

# These functions keep the meaning of their argument, or name its intervals in their levels.
_WRAPPERS = ("I", "factor", "as.factor", "relevel", "cut")
# By operator, the predicate if the comparison is true and if it is false.
_INEQUALITIES = {
    "<": ("below", "at least"),
    "<=": ("at most", "above"),
    ">": ("above", "at most"),
    ">=": ("at least", "below"),
}
_CONNECTIVES = {"&": "and", "|": "or"}


class Condition(NamedTuple):
    """A logical term with one subject, which completes "<subject> is <predicate>"."""

    subject: str
    true_predicate: str
    false_predicate: str
    is_equality: bool = False


def get_expression(variable: Variable) -> Expression | None:
    """Return the expression that computes `variable`, or None for a column of the data."""
    return variable.definition.expression if isinstance(variable.definition, ComputedTerm) else None


def add_term_labels(names: DisplayNames, variables: Iterable[Variable]) -> DisplayNames:
    """Return `names` with default labels for the computed `variables` and their levels."""
    labels = {}
    for variable in variables:
        if expression := get_expression(variable):
            labels[variable.name] = describe_expression(expression, names)
            if (source := _unwrap(expression)).kind == "name":
                labels |= {
                    (variable.name, level): names.get_level(source.text, level) for level in variable.levels
                }
    return names.with_defaults(labels)


def describe_expression(expression: Expression, names: DisplayNames) -> str:
    """Return `expression` with the labels of its columns, and with conditions in words."""
    if expression.kind != "number" and names.has_label(str(expression)):
        return names.get_name(str(expression))
    expression = _unwrap(expression)
    if condition := parse_condition(expression, names):
        return f"{condition.subject} {'= ' * condition.is_equality}{condition.true_predicate}"
    if expression.kind in _CONNECTIVES:
        parts = (describe_expression(part, names) for part in _list_operands(expression, expression.kind))
        return "(" + f" {_CONNECTIVES[expression.kind]} ".join(parts) + ")"
    return str(_relabel(expression, names))


def parse_condition(expression: Expression, names: DisplayNames) -> Condition | None:
    """Return a comparison, a test of membership or missingness, or its negation; otherwise None."""
    expression = _unwrap(expression)
    if expression.is_call("is.na"):
        return Condition(describe_expression(Arguments(expression)["x"], names), "missing", "not missing")
    if expression.kind == "!":
        condition = parse_condition(expression.parts[0], names)
        return condition and Condition(condition.subject, condition.false_predicate, condition.true_predicate)
    if expression.kind not in (*COMPARISONS, "%in%"):
        return None
    left, right = expression.parts
    subject = describe_expression(left, names)
    try:
        values = [names.get_level(str(left), value) for value in get_constants(right)]
    except ValueError:  # the right side is not constant
        values = [describe_expression(right, names)]
    listed = join_words(values, "or")
    if expression.kind in _INEQUALITIES:
        true_word, false_word = _INEQUALITIES[expression.kind]
        return Condition(subject, f"{true_word} {listed}", f"{false_word} {listed}")
    if expression.kind == "!=":
        return Condition(subject, f"not {listed}", listed)
    return Condition(subject, listed, f"not {listed}", is_equality=True)


def _list_operands(expression: Expression, connective: str) -> list[Expression]:
    """Return the operands of a chain of one `connective`, such as a, b and c of `a & b & c`."""
    if expression.kind != connective:
        return [expression]
    return [operand for part in expression.parts for operand in _list_operands(part, connective)]


def _unwrap(expression: Expression) -> Expression:
    """Remove the brackets and the `_WRAPPERS` around `expression`."""
    while expression.kind == "(" or expression.is_call(*_WRAPPERS):
        expression = expression.parts[0] if expression.kind == "(" else Arguments(expression)["x"]
    return expression


def _relabel(expression: Expression, names: DisplayNames) -> Expression:
    if expression.kind == "name":
        return expression._replace(text=names.get_name(expression.text))
    return expression._replace(parts=tuple(_relabel(part, names) for part in expression.parts))
