"""Running the chains of all datasets, one job at a time."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxtree.imputation.completion import ImputedValues
from jaxtree.imputation.derived import compute_derived, get_inputs
from jaxtree.imputation.encoding import MAX_LEVELS
from jaxtree.imputation.jobs import Job, KernelCall, StepKernels, build_jobs
from jaxtree.imputation.kernels.chains import build_features, draw_column, store_column
from jaxtree.imputation.kernels.column_draws import NO_DONOR, Draw
from jaxtree.imputation.kernels.state import (
    IGNORED,
    MISSING,
    OBSERVED,
    TRACED,
    ChainData,
    ClusterLayout,
    Equation,
)
from jaxtree.imputation.plan import ImputationStep, PreparedDataset
from jaxtree.imputation.request import FACTOR_METHODS, ImputationRequest
from jaxtree.imputation.tree_draws import describe_column, find_clustered_donors, find_leaf_donors
from jaxtree.ops.prng import fold_in, uniform
from jaxtree.runtime.batching import pad_rows
from jaxtree.runtime.execution import ExecutionConfig, select_execution
from jaxtree.runtime.jobs import run_jobs
from jaxtree.runtime.progress import Progress

_INITIAL_ITERATIONS = 3  # they leave out the deferred predictors
_METHODS_WITH_NEW_VALUES = ("norm", "lrd", "derived")


class ColumnDraws(NamedTuple):
    """The imputations of one column of one dataset, with imputations on the first axis."""

    missing_indices: np.ndarray  # into the request's column
    draws: np.ndarray  # the donors' indices there if integers, else the values
    traces: np.ndarray  # (imputations, iterations, 2): the mean and standard deviation of the imputed values

    @property
    def imputed_values(self) -> ImputedValues:
        return ImputedValues(self.missing_indices, self.draws)


DatasetDraws = dict[str, ColumnDraws]


def run_chains(
    request: ImputationRequest, datasets: Mapping[int, PreparedDataset]
) -> dict[int, DatasetDraws]:
    """Each dataset's draws, by column. Where there are new rows, only theirs."""
    results = {index: _allocate_draws(request, dataset) for index, dataset in datasets.items()}
    # Every chain has its own copy of the data, which is the size that decides the device.
    execution = select_execution(
        [np.broadcast_to(c.values, (request.m, len(c.values))) for c in request.columns.values()]
    )
    jobs = build_jobs(request, datasets, execution)
    progress = Progress(request.maxit * sum(job.chain_count * job.shape.row_count for job in jobs))
    run_jobs(
        lambda job: _JobRunner(request, job, datasets, execution).run(results, progress),
        jobs,
        execution,
        progress,
    )
    for draws in results.values():
        _compute_derived_draws(request, draws)
    return {
        index: {name: column for name, column in draws.items() if len(column.missing_indices)}
        for index, draws in results.items()
    }


def _get_reported_rows(dataset: PreparedDataset, target: int) -> np.ndarray:
    """The rows whose imputations the user receives."""
    start = dataset.training_row_count if len(dataset.rows) > dataset.training_row_count else 0
    return start + np.flatnonzero(dataset.columns[target].missing_mask[start:])


def _allocate_draws(request: ImputationRequest, dataset: PreparedDataset) -> DatasetDraws:
    results = {}
    for step in dataset.plan.steps:
        indices = dataset.rows[_get_reported_rows(dataset, step.target)]
        draws = np.empty((request.m, len(indices)), float if step.method in _METHODS_WITH_NEW_VALUES else int)
        results[dataset.plan.names[step.target]] = ColumnDraws(
            indices, draws, np.empty((request.m, request.maxit, 2))
        )
    return results


def _compute_derived_draws(request: ImputationRequest, draws: DatasetDraws) -> None:
    """Compute derived columns from their inputs' final values, without the chains' standardisation."""

    def read_completed(name: str, rows: np.ndarray) -> np.ndarray:
        column = request.columns[name].values
        values = np.tile(column[rows].astype(float), (request.m, 1))
        if name in draws:
            _, indices, draw_indices = np.intersect1d(rows, draws[name].missing_indices, return_indices=True)
            values[:, indices] = (
                draws[name].imputed_values.resolve(column)[:, draw_indices].astype(column.dtype)
            )
        return values

    for name, expression in request.derived.items():
        if name in draws:
            rows = draws[name].missing_indices
            draws[name].draws[:] = compute_derived(
                expression, request.columns, lambda name, rows=rows: read_completed(name, rows)
            )


def _initialise_chains(job: Job, datasets: Mapping[int, PreparedDataset]) -> tuple[np.ndarray, ChainData]:
    """The chains' arrays, with each missing value replaced by a random observed one."""
    cell_shape = (job.capacity, job.shape.column_count, job.shape.row_count)
    row_shape = (job.capacity, job.shape.row_count)
    values = np.zeros(cell_shape)
    layout = None
    if job.shape.cluster_count:
        layout = ClusterLayout(
            np.zeros(row_shape, np.int32), np.zeros(row_shape, bool), np.zeros(cell_shape, np.int32)
        )
    chains = ChainData(
        key=np.zeros(job.capacity, np.uint64),
        roles=np.full(cell_shape, IGNORED, np.int8),
        labels=np.zeros((*cell_shape[:2], MAX_LEVELS)),
        supports=np.zeros((*cell_shape[:2], 4)),
        clustering=layout,
    )
    for index, imputations, slots in job.ranges:
        dataset = datasets[index]
        row_count = len(dataset.rows)
        chains.key[slots] = fold_in(dataset.key, np.arange(imputations.start, imputations.stop))
        if layout and dataset.clustering:
            layout.cluster_ids[slots, :row_count] = dataset.clustering.cluster_ids
            layout.is_averaged[slots, :row_count] = dataset.clustering.is_averaged
            layout.source_rows[slots, : len(dataset.columns), :row_count] = dataset.clustering.source_rows
        for j, column in enumerate(dataset.columns):
            values[slots, j, :row_count] = column.values
            chains.labels[slots, j, : column.level_count] = column.labels
            if column.support:
                chains.supports[slots, j] = column.support.standardise(column.centre, column.scale)
        for step in job.plan.steps:
            j = step.target
            column_values = dataset.columns[j].values
            missing = np.flatnonzero(np.isnan(column_values))
            observed = np.flatnonzero(~np.isnan(column_values[: dataset.training_row_count]))
            roles = np.full(row_count, IGNORED, np.int8)
            roles[observed] = OBSERVED
            roles[missing] = MISSING
            roles[_get_reported_rows(dataset, j)] = TRACED
            chains.roles[slots, j, :row_count] = roles
            keys = fold_in(fold_in(chains.key[slots, None], np.zeros(1, int)), np.array([j]))
            values[slots, j, missing] = column_values[
                observed[(uniform(keys, missing) * len(observed)).astype(int)]
            ]
            if step.is_per_cluster and dataset.clustering:
                values[slots, j, missing] = values[slots, j, dataset.clustering.source_rows[j, missing]]
    return values, chains


class _JobRunner:
    def __init__(
        self,
        request: ImputationRequest,
        job: Job,
        datasets: Mapping[int, PreparedDataset],
        execution: ExecutionConfig,
    ) -> None:
        self._request = request
        self._job = job
        self._datasets = datasets
        self._is_sequential = execution.is_cpu
        self._values, self._chains = jax.device_put(_initialise_chains(job, datasets), execution.device)

    def run(self, results: Mapping[int, DatasetDraws], progress: Progress) -> None:
        job = self._job
        for call in job.uncompiled_kernels:
            self._compile_kernel(call)
            progress.check_cancelled()
        self._update_derived_columns(None)
        moments: list[list[jax.Array]] = [[] for _ in job.plan.steps]
        for iteration in range(1, self._request.maxit + 1):
            is_last = iteration == self._request.maxit
            is_initial = iteration <= _INITIAL_ITERATIONS and not is_last
            for step, kernels, step_moments in zip(job.plan.steps, job.kernels, moments, strict=True):
                if kernels:
                    equation = kernels.initial_equation if is_initial else kernels.equation
                    draw = self._draw_from_model(kernels, equation, iteration, job.chain_count)
                elif step.method == "cart":
                    draw = self._draw_from_tree(step, iteration, is_initial)
                else:
                    draw = self._compute_derived_column(step)
                step_moments.append(self._store(step, draw))
                if step.method != "derived":
                    self._update_derived_columns(step)
                if self._is_sequential:  # a whole iteration would delay Ctrl-C
                    self._values.block_until_ready()
                    progress.check_cancelled()
                if is_last:
                    self._write_results(step, jax.device_get(draw), np.stack(step_moments, 1), results)
            self._values.block_until_ready()
            progress.advance(job.chain_count * job.shape.row_count)

    def _compile_kernel(self, call: KernelCall) -> None:
        """Call a kernel on no chain. Workers share the calls, so they compile different ones at once."""
        config = call.step.features
        arguments = (self._chains, call.step.equation, np.int32(0), np.uint32(0))
        if call.builds_features:
            build_features(self._values, *arguments, config, self._is_sequential)
            return
        features = None
        if config:
            mean_count = len(call.step.equation.predictor_columns) * bool(config.cluster_capacity)
            shape = (self._job.capacity, mean_count + config.term_capacity, self._job.shape.row_count)
            features = jax.device_put(np.zeros(shape), self._values.device)
        draw_column(self._values, features, *arguments, call.step.draw, self._is_sequential)

    def _draw_from_model(
        self, kernels: StepKernels, equation: Equation, iteration: int, chain_count: int
    ) -> Draw:
        arguments = (self._chains, equation, np.int32(iteration), np.uint32(chain_count))
        features = None
        if kernels.features:
            features = build_features(self._values, *arguments, kernels.features, self._is_sequential)
        return draw_column(self._values, features, *arguments, kernels.draw, self._is_sequential)

    def _draw_from_tree(self, step: ImputationStep, iteration: int, is_initial: bool) -> Draw:
        job = self._job
        indices = [
            step.target,
            *(j for j in step.predictors if not (is_initial and j in step.deferred_predictors)),
        ]
        columns = [self._datasets[job.ranges[0].dataset].columns[j] for j in indices]
        values = np.asarray(self._values)[: job.chain_count, indices]
        roles = np.asarray(self._chains.roles)[: job.chain_count, step.target]
        keys = fold_in(fold_in(np.asarray(self._chains.key), np.array([iteration])), np.array([step.target]))
        variables = [describe_column(column) for column in columns]
        if layout := jax.device_get(self._chains.clustering):
            layout = ClusterLayout(
                layout.cluster_ids[: job.chain_count],
                layout.is_averaged[: job.chain_count],
                layout.source_rows[: job.chain_count, step.target],
            )
            donor_indices = find_clustered_donors(
                variables, values, roles, keys, self._request.donors, layout, step.is_per_cluster
            )
        else:
            donor_indices = find_leaf_donors(variables, values, roles, keys, self._request.donors)
        drawn_values = np.take_along_axis(values[:, 0], donor_indices, axis=1)
        return Draw(pad_rows(drawn_values, job.capacity), donor_indices)

    def _store(self, step: ImputationStep, draw: Draw) -> jax.Array:
        """Write `draw` to the chains, and return the moments of the imputed values."""
        job = self._job
        counts = (
            np.uint32(step.target),
            np.int32(job.plan.level_counts[step.target]),
            np.uint32(job.chain_count),
        )
        self._values, moments = store_column(
            self._values, draw.values, self._chains, *counts, job.blocks, self._is_sequential
        )
        return moments

    def _update_derived_columns(self, changed: ImputationStep | None) -> None:
        """Recompute the derived columns that read the column of step `changed`, or all of them."""
        plan = self._job.plan
        for step in plan.steps if self._request.derived else ():
            inputs = get_inputs(self._request.derived, plan.names[step.target])
            if inputs and (changed is None or plan.names[changed.target] in inputs):
                self._store(step, self._compute_derived_column(step))

    def _compute_derived_column(self, step: ImputationStep) -> Draw:
        """Evaluate the expression on the host. While the chains run, an undefined result is the mean."""
        names = self._job.plan.names
        inputs = {names[j]: np.asarray(self._values[:, j]) for j in step.predictors}
        values = np.zeros((self._job.capacity, self._job.shape.row_count))
        for index, _, slots in self._job.ranges:
            columns = self._datasets[index].columns
            decoded = {names[j]: columns[j].decode(inputs[names[j]][slots]) for j in step.predictors}
            expression = self._request.derived[names[step.target]]
            computed = compute_derived(expression, self._request.columns, decoded.__getitem__)
            target = columns[step.target]
            values[slots] = np.where(np.isfinite(computed), (computed - target.centre) / target.scale, 0)
        return Draw(values, np.full(values.shape, NO_DONOR))

    def _write_results(
        self, step: ImputationStep, draw: Draw, moments: np.ndarray, results: Mapping[int, DatasetDraws]
    ) -> None:
        """Write the job's part of one column's draws, in the user's units."""
        for index, imputations, slots in self._job.ranges:
            dataset = self._datasets[index]
            column = dataset.columns[step.target]
            result = results[index][column.variable.name]
            rows = _get_reported_rows(dataset, step.target)
            values = draw.values[slots, rows]
            donor_indices = draw.donor_indices[slots, rows]
            if step.method in _METHODS_WITH_NEW_VALUES:
                values = column.decode(values)
                donor_values = self._request.columns[column.variable.name].values[dataset.rows[donor_indices]]
                new_values = column.support.snap(values) if column.support else values
                result.draws[imputations] = np.where(donor_indices == NO_DONOR, new_values, donor_values)
            elif step.method in FACTOR_METHODS:
                result.draws[imputations] = dataset.rows[column.example_rows[values.astype(int)]]
            else:
                result.draws[imputations] = dataset.rows[donor_indices]
            result.traces[imputations, :, 0] = column.centre + column.scale * moments[slots, :, 0]
            result.traces[imputations, :, 1] = column.scale * np.sqrt(moments[slots, :, 1])
