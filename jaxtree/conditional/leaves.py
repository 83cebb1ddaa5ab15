"""Predictions that need a node's training rows: quantiles and survival curves."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxtree.conditional.design import CTreeDesign
from jaxtree.conditional.outcomes import join_response_tables
from jaxtree.conditional.quantiles import check_probabilities, check_times, compute_weighted_quantiles
from jaxtree.conditional.survival import SurvivalCurves, estimate_kaplan_meier
from jaxtree.data.columns import mark_complete_rows
from jaxtree.ops.backend import AnyArray
from jaxtree.ops.segments import concatenate_ranges, get_segment_offsets
from jaxtree.runtime.memory import require_memory
from jaxtree.tree.node_rows import find_node_rows
from jaxtree.tree.nodes import Nodes

MAX_CELLS = 1 << 29  # 4 GiB
# Node statistics of a survival tree saved without its rows: each node's range of its dataset's times.
TIMES_FIRST = "times_first"
TIMES_COUNT = "times_count"


def check_prediction_size(row_count: int, width: int, description: str, advice: str) -> None:
    """Raise an error if a table of predictions would exceed `MAX_CELLS` or the memory limit."""
    if row_count * width > MAX_CELLS:
        raise ValueError(
            f"the {description} would be {row_count:,} x {width:,} numbers; the limit is {MAX_CELLS:,}. "
            + advice
        )
    require_memory(10 * row_count * width, f"the {row_count:,} x {width:,} {description}", advice)


def require_prediction_memory(row_count: int, width: int, description: str, copy_count: float = 1) -> None:
    """Raise an error if `copy_count` copies of a table of predictions would exceed the memory limit."""
    size = 10 * copy_count * row_count * width
    require_memory(size, f"{row_count:,} x {width:,} {description}", "Predict fewer rows at a time")


def require_common_times(design: CTreeDesign, type: str, at: ArrayLike | None) -> None:
    """Raise an error if the fits of a batch are asked for survival curves without the times `at`."""
    if at is None and str(type).lower() == "prob" and design.formula.censored:
        raise ValueError(
            "each dataset has its own event times, so the survival curves of a batch need at=, such as "
            "at=[12, 24]; for a dataset's whole curves use fits[i]"
        )


class TrainingRows:
    """The training rows of some nodes. `rows` and `weights` hold `count[i]` entries for node i, in turn."""

    def __init__(self, design: CTreeDesign, nodes: Nodes, node_indices: np.ndarray) -> None:
        self.design = design
        training_data = design.training_data
        node_statistics = nodes.node_statistics
        if TIMES_FIRST in node_statistics:
            dataset_offsets = get_segment_offsets(training_data.lengths)[nodes.get_tree_indices()]
            starts = (dataset_offsets + node_statistics[TIMES_FIRST])[node_indices]
            self.count = node_statistics[TIMES_COUNT][node_indices]
            self.rows = concatenate_ranges(starts, self.count)
        else:
            is_fitted = (node_statistics["n"][nodes.get_roots()] > 0).repeat(training_data.lengths)
            is_usable = mark_complete_rows(training_data.responses, training_data.weights) & is_fitted
            self.rows, self.count, _ = find_node_rows(
                training_data, nodes, node_indices, np.flatnonzero(is_usable)
            )
        weights = training_data.weights
        self.weights = self.read(weights.values) if weights else np.ones(len(self.rows))

    def read(self, values: AnyArray) -> np.ndarray:
        """Return the entries of a training column for these rows."""
        return np.asarray(values)[self.rows].astype(float)

    def estimate_curves(self) -> SurvivalCurves:
        if not self.design.formula.censored:
            raise ValueError("survival curves need a censored response, as in 'Surv(time, event) ~ .'")
        time, event = (self.read(column.values) for column in self.design.time_and_event)
        return estimate_kaplan_meier(time, event, self.weights, self.count)[0]

    def compute_survival(self, at: ArrayLike | None, prediction_count: int = 0) -> pd.DataFrame:
        """Return each node's curve at the times `at`, by default those of all events.

        The caller expands the table to `prediction_count` rows, which must fit in memory.
        """
        curves = self.estimate_curves()
        times = np.unique(curves.time[curves.events > 0]) if at is None else check_times(at)
        check_prediction_size(prediction_count, len(times), "survival curves", "Give fewer times in at=")
        return pd.DataFrame(curves.evaluate(times), columns=pd.Index(times, name="time"))

    def compute_quantiles(self, at: ArrayLike | None) -> pd.DataFrame:
        """Return each node's quantiles of the numeric responses, or of the survival time."""
        probabilities = check_probabilities(at)
        columns = pd.Index(probabilities, name="probability")
        if self.design.formula.censored:
            return pd.DataFrame(self.estimate_curves().compute_quantiles(probabilities), columns=columns)
        responses = self.design.training_data.responses
        tables = {}
        for variable, values in responses:
            if not variable.categorical:
                quantiles = compute_weighted_quantiles(
                    self.read(values), self.weights, self.count, probabilities
                )
                tables[variable.name] = pd.DataFrame(quantiles, columns=columns)
        if not tables:
            raise ValueError(
                f"type='quantile' needs a numeric response, but {responses[0].variable.name!r} is categorical"
            )
        return join_response_tables(tables, len(responses))
