"""The data that `impute` completes."""

from typing import NamedTuple

import numpy as np

from jaxtree.data.batch import Batch, Datasets, as_datasets
from jaxtree.data.imputations import Imputations
from jaxtree.formula.expressions import Expression
from jaxtree.imputation.completion import UserFrame, append_column, copy_frame
from jaxtree.imputation.derived import DerivedColumns, compute_derived


class Source(NamedTuple):
    datasets: Datasets
    frame: UserFrame | None  # None for a Batch

    @staticmethod
    def from_data(data: UserFrame | Batch) -> "Source":
        """Copy a frame, so that later edits do not reach the imputations."""
        if isinstance(data, Imputations):
            raise TypeError("the data are imputed already; give the frame that has the missing values")
        if isinstance(datasets := as_datasets(data), Batch):
            return Source(datasets, None)
        frame = copy_frame(data)
        return Source(as_datasets(frame), frame)

    @property
    def data(self) -> UserFrame | Batch:
        """The frame or the `Batch`."""
        return self.datasets if self.frame is None else self.frame

    def add_derived_columns(self, derived: DerivedColumns) -> "Source":
        """Append the derived columns that the data lack. They are missing wherever an input is."""
        source = self
        for name, expression in derived.items():
            if name not in source.datasets.columns:
                values = source._compute_column(expression)
                source = Source.from_data(append_column(source.data, name, values))
        return source

    def _compute_column(self, expression: Expression) -> np.ndarray:
        columns = {name: self.datasets.column(name) for name in expression.names()}
        if any(column.mark_missing().all() for column in columns.values()):  # its type is arbitrary
            return np.full(self.datasets.lengths.sum(), np.nan)
        return compute_derived(expression, columns, lambda name: np.asarray(columns[name].values))
