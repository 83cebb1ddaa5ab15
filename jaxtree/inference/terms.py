"""The coefficients of a regression in words: "treatment: B vs A", not "treatmentB"."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxtree.formula.contrasts import FactorCoding
from jaxtree.formula.expressions import Expression
from jaxtree.formula.model_matrix import assign_contrasts, get_column_names
from jaxtree.formula.terms import Term, format_term
from jaxtree.mixed.design import Design
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.term_labels import describe_expression

type _Codings = Mapping[Expression, FactorCoding]

_TRENDS = {".L": "linear trend", ".Q": "quadratic trend", ".C": "cubic trend"}
_MAX_NAMED_REFERENCES = 2


def describe_coefficients(
    design: Design, names: DisplayNames, intercept: str = "Mean", dataset: int | None = None
) -> dict[str, str]:
    """Return a label for each fixed effect of `design`, by its name. `intercept` names the mean's scale.

    A `dataset` that lacks some levels of its batch can have other reference levels, which its labels name.
    """
    terms = design.formula.fixed
    labels = dict(_list_labels(terms, design.codings, names, intercept))
    if dataset is None:
        return labels
    codings = {
        factor: coding._replace(patterns=coding.patterns[coding.pattern[[dataset]]], pattern=np.zeros(1, int))
        for factor, coding in design.codings.items()
    }
    return labels | dict(_list_labels(terms, codings, names, intercept))


def _list_labels(
    terms: Sequence[Term], codings: _Codings, names: DisplayNames, intercept: str
) -> Iterator[tuple[str, str]]:
    """Yield the name and the label of each column of the model matrix."""
    for term, contrasts in assign_contrasts(terms, codings):
        if not term:
            yield format_term(term), _describe_intercept(terms, codings, names, intercept)
            continue
        column_names = [get_column_names(part, codings, contrasts.get(part, False)) for part in term]
        labels = [
            _describe_columns(part, codings[part], contrasts[part], names)
            if part in codings
            else _describe_numeric_columns(part, names)
            for part in term
        ]
        yield from zip(
            map(":".join, itertools.product(*column_names)),
            map(join_interaction, itertools.product(*labels)),
            strict=True,
        )


def _describe_numeric_columns(expression: Expression, names: DisplayNames) -> list[str]:
    label = describe_expression(expression, names)
    count = len(get_column_names(expression, {}, False))
    return [label] if count == 1 else [f"{label}, basis function {number + 1}" for number in range(count)]


def join_interaction(parts: Sequence[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    return " \N{MULTIPLICATION SIGN} ".join(f"({part})" if ": " in part else part for part in parts)


def _get_level_labels(factor: Expression, coding: FactorCoding, names: DisplayNames) -> list[str]:
    column = next(factor.names(), str(factor))
    return [
        names.get_level(column, coding.variable.levels[i]) for i in np.flatnonzero(coding.patterns.any(0))
    ]


def _get_matrix(coding: FactorCoding, use_contrasts: bool) -> np.ndarray:
    """Return the value of each column at each level that any dataset has: (columns, levels)."""
    is_used = coding.patterns.any(0)
    united = coding._replace(patterns=is_used[None], pattern=np.zeros(1, int))
    codes = np.flatnonzero(is_used)
    return np.array(united.build_columns(codes, np.zeros(1, int), np.array([len(codes)]), use_contrasts))


def _is_indicator(matrix: np.ndarray) -> bool:
    """Return whether each row of `matrix` marks one level, a different one in each."""
    return bool(np.isin(matrix, (0, 1)).all() and (matrix.sum(1) == 1).all() and matrix.sum(0).max() <= 1)


def _describe_columns(
    factor: Expression, coding: FactorCoding, use_contrasts: bool, names: DisplayNames
) -> Iterator[str]:
    name = describe_expression(factor, names)
    levels = _get_level_labels(factor, coding, names)
    matrix = _get_matrix(coding, use_contrasts)
    column_names = coding.get_column_names(use_contrasts)
    if _is_indicator(matrix) and len(matrix) == len(column_names):
        reference = f" vs {levels[matrix.sum(0).argmin()]}" * use_contrasts
        yield from (f"{name}: {levels[column.argmax()]}{reference}" for column in matrix)
        return
    for column_name in column_names:
        suffix = column_name.removeprefix(coding.variable.name)
        yield f"{name}: {_TRENDS.get(suffix, 'contrast ' + suffix.lstrip('^'))}"


def _describe_intercept(terms: Sequence[Term], codings: _Codings, names: DisplayNames, intercept: str) -> str:
    """The intercept is a mean only at the reference values of the regressors, which the label says."""
    references = []
    for part in dict.fromkeys(itertools.chain(*terms)):
        name = describe_expression(part, names)
        if part not in codings:
            references.append(f"{name} = 0")
        elif _is_indicator(matrix := _get_matrix(codings[part], True)):
            level = _get_level_labels(part, codings[part], names)[matrix.sum(0).argmin()]
            references.append(f"{name} = {level}")
    if len(references) > _MAX_NAMED_REFERENCES:
        return f"{intercept} at the reference values"
    return f"{intercept} at {', '.join(references)}" if references else intercept
