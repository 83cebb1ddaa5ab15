"""The statistic of every cut in one node, recomputed from the training rows by the builder's searches."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxtree.model_based.cut_search import list_cuts
from jaxtree.model_based.design import TreeDesign
from jaxtree.model_based.growth import pack_roots, prepare_chunk
from jaxtree.model_based.kernels.arrays import ModelConfig
from jaxtree.model_based.kernels.criteria import SearchInputs, compute_marginal_scores
from jaxtree.model_based.kernels.node_fits import Level, fit_nodes
from jaxtree.model_based.splitting import assign_sides, get_level_buckets, sort_search_rows
from jaxtree.model_based.subset_search import SubsetConfig, list_subsets, number_levels
from jaxtree.ops.backend import AnyArray
from jaxtree.runtime.batching import pad_rows
from jaxtree.runtime.execution import select_execution
from jaxtree.runtime.progress import Progress
from jaxtree.tree.builder import Frontier
from jaxtree.tree.fitting import Chunk
from jaxtree.tree.level_order import EXHAUSTIVE_LEVELS
from jaxtree.tree.node_rows import stage_node
from jaxtree.tree.nodes import Nodes
from jaxtree.tree.partition import RowPartition
from jaxtree.tree.splits import LEFT, Splits
from jaxtree.tree.tables import build_split_columns


def compute_cut_statistics(
    design: TreeDesign,
    dataset: int,
    nodes: Nodes,
    node: int,
    variables: Sequence[int],
    offsets: np.ndarray | None = None,
) -> pd.DataFrame:
    """`offsets` are those of the dataset's rows, in a GLMM tree."""
    training_data = design.training_data.select_dataset(dataset)
    execution = select_execution([column.values for column in training_data.columns])
    frames = []
    with execution.scope():
        staged, roots, node_rows = stage_node(training_data, nodes, node, execution)
        splitter, data = prepare_chunk(
            design, Chunk(staged, execution, Progress(0), slice(dataset, dataset + 1))
        )
        model = splitter.init_state(data, Frontier.from_roots(pack_roots(data, roots)))
        offsets = None if offsets is None else pad_rows(offsets, len(data.table))
        all_rows = node_rows.list_rows()
        min_size = np.full(splitter.config.node_capacity, nodes.node_statistics["minsize"][node])
        for variable in variables:
            column = np.full(len(min_size), variable, np.int32)
            grouping = int(splitter.find_marginal_grouping(model, 0 * column, column)[0])
            is_missing = np.isnan(np.asarray(staged.matrix)[all_rows, variable])
            routes_missing = design.options.mia and bool(is_missing.any())
            # As in growth, only `mia` and marginal scores use the fit that includes the missing rows.
            uses_all_rows = routes_missing or grouping >= 0
            rows = all_rows if uses_all_rows else all_rows[~is_missing]
            has_missing = uses_all_rows and bool(is_missing.any())
            config = splitter.config._replace(mia=routes_missing, has_missing=has_missing)
            count = pad_rows(np.array([len(rows)]), config.node_capacity)
            partition = RowPartition.from_rows(rows, count, len(data.table), execution.is_cpu)
            level = Level(data, offsets, fit_nodes(config, data, offsets, partition))
            inputs = SearchInputs(level, partition, column, None, np.array(np.nan, float), min_size)
            if grouping >= 0:
                assert model.between_excess is not None
                scores = compute_marginal_scores(
                    config, inputs, grouping, model.between_excess[0 * column, column]
                )
                inputs = inputs._replace(marginal_scores=scores)
            splits, left_weight, gain = _list_splits(config, inputs, design.subset_level_count)
            splits.variable[:] = variable
            splits.cut[:] /= staged.scale[0, variable]
            m = design.imputation_count
            frame = pd.DataFrame(build_split_columns(splits, design.variables))
            if design.options.mia:
                frame["missing_left"] = pd.arrays.BooleanArray(
                    splits.missing_left, np.full(len(frame), not routes_missing)
                )
            frames.append(frame.assign(n_left=left_weight / m, statistic=gain / m))
    return pd.concat(frames, ignore_index=True)


def _list_ordered_splits(
    config: ModelConfig, inputs: SearchInputs, missing_value: float = np.nan
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The cuts, their left children's weights, and their statistics. NaN sorts as `missing_value`."""
    inputs = sort_search_rows(inputs, missing_value)
    is_admissible, gain, left_weight = list_cuts(config, inputs)
    indices = np.flatnonzero(is_admissible)
    order = np.asarray(inputs.nodes.order)
    values = (
        np.asarray(inputs.level.data.matrix)[:, inputs.variable[0]]
        if inputs.keys is None
        else np.asarray(inputs.keys)[:, 0]
    )
    # The split that isolates the missing rows is listed once, with an infinite cut.
    cuts = np.where(np.isnan(values[order[indices + 1]]), np.inf, values[order[indices]])
    is_listed = ~np.isnan(cuts)
    return cuts[is_listed], left_weight[indices[is_listed]], gain[indices[is_listed]]


def _list_splits(
    config: ModelConfig, inputs: SearchInputs, side_count: int
) -> tuple[Splits, AnyArray, AnyArray]:
    """Every admissible split of the first node, its left child's weight, and its statistic."""
    if not inputs.level.data.is_nominal[inputs.variable[0]]:
        missing_values = (np.inf, -np.inf) if config.mia else (np.nan,)
        parts = [_list_ordered_splits(config, inputs, value) for value in missing_values]
        cuts, left_weight, gain = map(np.concatenate, zip(*parts, strict=True))
        missing_left = np.arange(len(cuts)) >= len(parts[0][0])
        splits = Splits.none(len(cuts), side_count)._replace(cut=cuts, missing_left=missing_left)
        return splits, left_weight, gain
    levels = number_levels(config, inputs)
    inputs = inputs._replace(keys=levels.keys)
    if levels.count[0] > EXHAUSTIVE_LEVELS:
        cuts, left_weight, gain = _list_ordered_splits(config, inputs)
    else:
        level_count = next(upper for _, upper in get_level_buckets(config) if levels.count[0] <= upper)
        subsets = list_subsets(SubsetConfig(config, level_count), inputs)
        cuts = np.flatnonzero(subsets.is_admissible)
        left_weight = subsets.left_weight[cuts]
        gain = subsets.gain[cuts]
    first = np.zeros(len(cuts), int)
    sides, is_swapped = assign_sides(levels.key_of_level[first], levels.count[first], cuts)
    left_weight = np.where(is_swapped, inputs.level.fits.weight[0] - left_weight, left_weight)
    splits = Splits.none(len(cuts), side_count)
    return splits._replace(sides=sides[:, :side_count], missing_left=sides[:, -1] == LEFT), left_weight, gain
