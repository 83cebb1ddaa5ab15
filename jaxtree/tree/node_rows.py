"""The training rows of a fitted tree's nodes, recovered by routing the training data again."""

from typing import NamedTuple

import numpy as np

from jaxtree.data.batch import Batch
from jaxtree.ops.segments import concatenate_ranges
from jaxtree.runtime.execution import ExecutionConfig
from jaxtree.runtime.shapes import choose_row_capacity
from jaxtree.tree.fitting import TrainingData, select_usable_rows
from jaxtree.tree.nodes import Nodes
from jaxtree.tree.partition import RowPartition
from jaxtree.tree.routing import find_leaves
from jaxtree.tree.staging import DeviceMatrix, stage_matrix


class NodeRows(NamedTuple):
    """The rows of some nodes, node after node. A node's rows are ordered by leaf."""

    rows: np.ndarray
    counts: np.ndarray  # by node
    leaves: np.ndarray  # by row


def find_node_rows(
    training_data: TrainingData, nodes: Nodes, node_indices: np.ndarray, rows: np.ndarray
) -> NodeRows:
    """Return those of the `rows` that reach each of the `node_indices`.

    `nodes` has one tree for each dataset of `training_data`.
    """
    data = Batch._from_encoded(training_data.predictors, training_data.lengths)
    predictors = [column.variable for column in training_data.predictors]
    leaves = find_leaves(nodes, predictors, data, nodes.get_roots())[rows]
    order = leaves.argsort(kind="stable")
    starts, stops = leaves[order].searchsorted([node_indices, node_indices + nodes.size[node_indices]])
    counts = stops - starts
    selected = order[concatenate_ranges(starts, counts)]
    return NodeRows(rows[selected], counts, leaves[selected])


def stage_node(
    training_data: TrainingData, nodes: Nodes, node: int, execution: ExecutionConfig
) -> tuple[DeviceMatrix, RowPartition, RowPartition]:
    """Stage one dataset. Return its matrix, the rows of its tree's root, and the rows of `node`."""
    lengths = training_data.lengths
    capacity = choose_row_capacity(int(lengths[0]))
    values = [column.values for column in training_data.columns]
    staged = stage_matrix(values, 0, lengths, training_data.scalable, capacity, execution)
    roots = select_usable_rows(training_data, staged, lengths, {}, execution)[0]
    if node == 0:
        return staged, roots, roots
    rows, counts, _ = find_node_rows(training_data, nodes, np.array([node]), roots.list_rows())
    return staged, roots, RowPartition.from_rows(np.sort(rows), counts, capacity, execution.is_cpu)
