"""A model tree's design on held-out rows, coded so that each coefficient keeps its meaning."""

from collections.abc import Collection

import numpy as np

from jaxtree.data.batch import Datasets
from jaxtree.data.columns import Column, Variable, conform_column
from jaxtree.formula.evaluation import ComputedTerm, ReadColumn, get_definition
from jaxtree.mixed.design import Design
from jaxtree.runtime.jax_config import compute_scope
from jaxtree.stats.families import LINEAR


class _ConformedData:
    """Data whose factors have the levels, in the order, that they had when the tree was grown."""

    def __init__(self, data: Datasets, variables: Collection[Variable]) -> None:
        self._data = data
        self._variables = {variable.name: variable for variable in variables if variable.categorical}
        self.lengths = data.lengths
        self.columns = data.columns

    def column(self, name: str, *, training: bool = False) -> Column:
        column = self._data.column(name, training=training)
        variable = self._variables.get(name)
        return column if variable is None else Column(variable, np.asarray(conform_column(column, variable)))


class _TermByDataset(ComputedTerm):
    """A term that computes part i of the data with row i of its parameters."""

    def compute(self, read: ReadColumn, lengths: np.ndarray, datasets: np.ndarray | None = None) -> Column:
        return super().compute(read, lengths, np.arange(len(lengths)) if datasets is None else datasets)


def check_confirmable_family(family: str, link: str | None) -> None:
    if family == "ordinal":
        raise ValueError(
            "confirm is not available for a tree with family='ordinal'; use a conditional inference tree, or "
            "a numeric or binary outcome"
        )
    if family == "gaussian" and link not in (None, "identity"):
        raise ValueError(f"confirm is not available for a tree with family='gaussian' and link={link!r}")


def build_held_out_design(training: Design, data: Datasets, training_datasets: np.ndarray) -> Design:
    """The tree's model without its splits, on `data`.

    Part i of `data` gets the centres, knots and contrasts of dataset `training_datasets[i]` of `training`.
    A level that this dataset did not have counts as missing.
    """
    model = training.model
    if model.family == LINEAR:
        model = model._replace(family=None, reml=True)
    if model.family is not None:
        check_confirmable_family(model.family.name, model.family.link)
    columns = dict(zip(training.formula.responses, training.responses, strict=True))
    columns |= {term: training.frame[term] for term in (*training.formula.predictors, *training.offset_terms)}
    definitions = [get_definition(term, column.variable) for term, column in columns.items()]
    learnt_terms = tuple(
        _TermByDataset(*term.select_datasets(training_datasets)) for term in definitions if term.parameters
    )
    conformed = _ConformedData(data, [column.variable for column in columns.values()])
    with compute_scope():
        design = Design(model._replace(learnt_terms=learnt_terms), conformed)
        for term, coding in training.codings.items():
            pattern = coding.pattern[training_datasets]
            codes = np.asarray(conform_column(design.frame[term], coding.variable))
            is_known = coding.patterns[pattern.repeat(data.lengths), np.nan_to_num(codes).astype(int)]
            design.frame[term] = Column(coding.variable, np.where(is_known, codes, np.nan))
            design.codings[term] = coding._replace(pattern=pattern)
        design._code_fixed_effects()
    return design
