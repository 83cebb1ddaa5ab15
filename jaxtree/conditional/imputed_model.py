"""The result class and model that Stack/M trees and pooled trees share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import pandas as pd

from jaxtree.conditional.cut_statistics import compute_cut_statistics
from jaxtree.conditional.design import CTreeDesign
from jaxtree.conditional.model import ConditionalModel
from jaxtree.conditional.options import CTreeOptions
from jaxtree.conditional.results import ConditionalTree
from jaxtree.conditional.stack import Stacking
from jaxtree.tree.nodes import Nodes
from jaxtree.tree.text import format_size


class ImputedTree(ConditionalTree):
    """A conditional inference tree on imputations. A node's `n` is its mean size in one imputation."""

    _model: "ImputedModel"  # pyrefly: ignore[bad-override-mutable-attribute]

    @property
    def m(self) -> int:
        """The number of imputations."""
        return self._model.stacking.m

    def __repr__(self) -> str:
        stacked_count = int(self._model.design.training_data.lengths[0])
        size_line = (
            f"Imputations: {self.m:,}, each of {stacked_count // self.m:,} rows ({stacked_count:,} stacked)"
        )
        return "\n".join([super().__repr__(), "", size_line, *self._model.describe_method(self._nodes)])


class ImputedModel(ConditionalModel, ABC):
    tree_type = ImputedTree

    def __init__(self, design: CTreeDesign, options: CTreeOptions, stacking: Stacking) -> None:
        super().__init__(design, options)
        self.stacking = stacking
        self.outcomes = stacking.outcomes

    @abstractmethod
    def describe_method(self, nodes: Nodes) -> list[str]:
        """Return the lines of the printout that state how the tests allow for the imputations."""

    @property
    def heading(self) -> str:
        center_by = self.stacking.center_by
        return super().heading + f"\nResponses are centred within {center_by}" * (center_by is not None)

    def create_tree(self, nodes: Nodes, dataset: int, dropped: int) -> ImputedTree:
        design = self.design._replace(training_data=self.design.training_data.select_dataset(dataset))
        return self.tree_type(nodes, type(self)(design, self.options, self.stacking), dropped)

    def compute_split_statistics(self, nodes: Nodes, node: int, variables: Sequence[int]) -> pd.DataFrame:
        """Return the statistics of the stack, scaled to one imputation."""
        m = self.stacking.m
        stacked_nodes = nodes._replace(node_statistics={"n": nodes.node_statistics["stacked_n"]})
        stacked_options = self.stacking.scale_options(self.options)
        table = compute_cut_statistics(self.design, stacked_options, stacked_nodes, node, variables)
        divisor = m**0.5 if self.options.splitstat == "maximum" else m
        return table.assign(n_left=table["n_left"] / m, statistic=table["statistic"] / divisor)

    def _format_size(self, weight: float) -> str:
        return format_size(weight, is_mean_count=not self.design.training_data.weights)
