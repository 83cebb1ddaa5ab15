"""Confirming model-based and GLMM trees: differences between nodes in the coefficients that the tree tested.

The tree is cut off at each depth in turn, and its model is fitted to every completed data set. A split is
tested in the fit whose deepest leaves are its children.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxtree.confirmation.comparisons import MAX_PARAMETERS, Table, assign_rows, create_untested
from jaxtree.confirmation.group_fits import fit_groups
from jaxtree.confirmation.held_out_design import build_held_out_design
from jaxtree.confirmation.node_contrasts import NodeComparer, NodeSizes, pool_each, pool_jointly
from jaxtree.confirmation.options import ConfirmationOptions
from jaxtree.confirmation.outcomes import COEFFICIENTS, Outcome
from jaxtree.data.batch import read_grouping_column
from jaxtree.data.imputations import Imputations
from jaxtree.data.number_format import format_quantity
from jaxtree.data.statuses import Statuses
from jaxtree.formula.model_matrix import MAX_COLUMNS
from jaxtree.inference.terms import describe_coefficients
from jaxtree.mixed.design import Design, Grouping
from jaxtree.mixed.groups import to_integer_codes
from jaxtree.model_based.design import TreeDesign
from jaxtree.model_based.model import NodeModels
from jaxtree.ops.segments import get_segment_ids, number_distinct
from jaxtree.runtime.batching import group_by_label
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.nodes import Nodes
from jaxtree.tree.routing import find_leaves

_MIN_GROUP_COUNT = 4  # smaller trees are padded to this, so that most fits compile one model
_FEW_CLUSTERS = 10


def get_outermost_grouping(design: Design) -> Grouping | None:
    """The grouping whose clusters are independent; of crossed ones, the largest."""
    return design.groupings[-1 if design.nested else 0] if design.groupings else None


def resolve_model_options(options: ConfirmationOptions, design: TreeDesign) -> ConfirmationOptions:
    """Reject the options that only conditional inference trees have, and default to the tree's clusters."""
    if not design.likelihood.family:
        raise ValueError("confirm has no held-out model for the loss= of mob; use lmtree or glmtree")
    check_model_options(options)
    grouping = get_outermost_grouping(design.regression)
    grouping_name = None if grouping is None else grouping.name
    return replace(options, cluster=options.cluster or design.options.cluster or grouping_name)


def check_model_options(options: ConfirmationOptions) -> None:
    defaults = {"fixed": None, "within": False, "outcome_type": "auto", "small_sample": None}
    for name, default in defaults.items():
        if (value := getattr(options, name)) != default:
            raise ValueError(
                f"{name}={value!r} is for conditional inference trees; leave it out, as a model-based or "
                "GLMM tree is confirmed in its own model"
            )


class ModelTreeAnalysis:
    """The tables of a confirmation, for one tree per dataset. Errors are recorded in `statuses`."""

    def __init__(
        self,
        nodes: Nodes,
        model: NodeModels,
        imputations: Imputations,
        options: ConfirmationOptions,
        statuses: Statuses,
    ) -> None:
        data = imputations.separate()
        tree_design = model.design
        self._nodes = nodes
        self._options = options
        self._statuses = statuses
        self._m = imputations.m
        self._local = tree_design.local
        self._tested = np.arange(len(self._local)) if tree_design.parm is None else tree_design.parm
        training_datasets = model.get_part_datasets(imputations.stacked()).repeat(self._m)
        self._design = design = build_held_out_design(tree_design.regression, data, training_datasets)
        self._has_intercept = design.x[self._local[0]].values is None
        labels = describe_coefficients(tree_design.regression, DisplayNames(), "Intercept")
        term_labels = tuple(labels.get(name, name) for name in tree_design.names)
        response_name = ", ".join(map(str, design.formula.responses))
        self.outcome = Outcome(response_name, COEFFICIENTS, tree_design.names, term_labels)
        self._dataset_of_node = nodes.get_tree_indices()
        fit_of_row = get_segment_ids(data.lengths)
        self._imputation_of_row = fit_of_row % self._m

        grouping = get_outermost_grouping(design)
        valid_row_mask = design.mark_valid_rows()
        self._unit_of_row = np.arange(len(fit_of_row))
        if options.cluster is not None:
            is_grouping = grouping and grouping.name == options.cluster
            codes = to_integer_codes(
                np.asarray(grouping.clusters.codes)
                if grouping and is_grouping
                else read_grouping_column(data, "cluster", options.cluster).values
            )
            statuses.record_error(
                np.bincount(
                    fit_of_row[valid_row_mask & (codes < 0)] // self._m, minlength=len(statuses.failed)
                )
                > 0,
                f"column {options.cluster!r} has missing values; fill them in or drop those rows",
            )
            code_count = int(codes.max(initial=0)) + 1
            self._unit_of_row = number_distinct(
                fit_of_row * code_count + codes.clip(0), len(data) * code_count
            )[1]
        node_of_row = find_leaves(nodes, tree_design.variables, data, nodes.get_roots().repeat(self._m))
        self._node_of_row = np.where(valid_row_mask, node_of_row, -1)
        self._is_usable_row = ~statuses.failed[fit_of_row // self._m]

    def list_warnings(self) -> Iterator[str]:
        """Call this after `compute_tables`."""
        is_excluded = (self._node_of_row < 0) | (self._nodes.size[self._node_of_row] > 1)
        if count := (is_excluded & self._is_usable_row).sum() // self._m:
            yield (
                f"the leaves omit {format_quantity(int(count), 'confirmation row')} with a missing value, a "
                "weight of 0, or a level that the tree was not grown on; impute missing values, and merge "
                "rare levels"
            )
        cluster_counts = self._sizes.unit_counts[self._nodes.get_roots()[~self._statuses.failed], 0]
        if self._options.cluster and (count := cluster_counts.min(initial=_FEW_CLUSTERS)) < _FEW_CLUSTERS:
            yield (
                f"the confirmation data has only {count:.0f} clusters of {self._options.cluster!r}; "
                f"tests with under {_FEW_CLUSTERS} are weak"
            )

    def compute_tables(self) -> dict[str, Table]:
        """The tables "omnibus", "splits", "contrasts" and "nodes", each sorted by its column "node"."""
        nodes = self._nodes
        roots = nodes.get_roots()
        self._statuses.record_error(
            nodes.size[roots] * len(self._local) > MAX_COLUMNS,
            f"the tree's nodes have over {MAX_COLUMNS:,} coefficients in all; prune it",
        )
        tree_depths = np.maximum.reduceat(nodes.depth, roots)
        node_of_row_by_depth = self._list_ancestors()
        self._sizes = self._count_units(node_of_row_by_depth)
        self._is_testable = (self._sizes.row_counts.min(1) >= self._options.min_node) & (
            self._sizes.unit_counts.min(1) > 1
        )
        term_count = len(self._local)
        self._omnibus = create_untested(
            len(roots), np.where(tree_depths > 0, "fewer than two leaves can be tested", "no split")
        )
        self._omnibus["leaves"] = np.add.reduceat(1 * ((nodes.size == 1) & self._is_testable), roots)
        self._splits = create_untested(len(nodes.size), "")
        self._contrasts = {
            name: np.full((len(nodes.size), len(self._tested)), np.nan)
            for name in ("contrast", "se", "df", "lower", "upper", "p")
        }
        self._estimates = {
            name: np.full((len(nodes.size), term_count), np.nan)
            for name in ("estimate", "se", "lower", "upper")
        }
        for depth, node_of_row in enumerate(node_of_row_by_depth):
            self._analyse_depth(depth, node_of_row, tree_depths)
        return self._assemble_tables()

    def _list_ancestors(self) -> list[np.ndarray]:
        """For each depth, every row's leaf in the tree that is cut off there, or -1."""
        nodes = self._nodes
        parents = nodes.get_parents()
        ancestors = np.arange(len(nodes.size))
        result = []
        for depth in range(nodes.depth.max(), -1, -1):
            ancestors = np.where(nodes.depth[ancestors] > depth, parents[ancestors], ancestors)
            is_leaf = (nodes.size[ancestors] == 1) | (nodes.depth[ancestors] == depth)
            result.append(np.append(np.where(is_leaf, ancestors, -1), -1)[self._node_of_row])
        return result[::-1]

    def _count_units(self, node_of_row_by_depth: list[np.ndarray]) -> NodeSizes:
        cell_count = len(self._nodes.size) * self._m
        sums = np.zeros((3, cell_count))
        unit_count = self._unit_of_row.max(initial=0) + 1
        for depth, node_of_row in enumerate(node_of_row_by_depth):
            rows = np.flatnonzero((node_of_row >= 0) & (self._nodes.depth[node_of_row] == depth))
            cells = node_of_row[rows] * self._m + self._imputation_of_row[rows]
            keys, sizes = np.unique(cells * unit_count + self._unit_of_row[rows], return_counts=True)
            sums += [
                np.bincount(keys // unit_count, weights, cell_count) for weights in (sizes, None, sizes**2.0)
            ]
        row_counts, unit_counts, squares = sums.reshape(3, -1, self._m)
        return NodeSizes(row_counts, unit_counts, row_counts**2 / np.maximum(squares, 1))

    def _analyse_depth(self, depth: int, node_of_row: np.ndarray, tree_depths: np.ndarray) -> None:
        nodes = self._nodes
        roots = nodes.get_roots()
        is_group = (nodes.depth == depth) | ((nodes.size == 1) & (nodes.depth < depth))
        preceding = is_group.cumsum() - is_group
        group_of_node = preceding - preceding[roots][self._dataset_of_node]
        group_of_row = np.where(node_of_row >= 0, group_of_node[node_of_row], np.nan)
        row_counts, _, unit_counts = self._sizes
        scales = (
            unit_counts
            / np.maximum(unit_counts - 1, 0.5)
            * (row_counts - 1).clip(0)
            / (row_counts - len(self._local)).clip(1)
        )
        score_scales = np.sqrt(scales)[node_of_row, self._imputation_of_row]
        datasets = np.flatnonzero((tree_depths >= depth) & ~self._statuses.failed)
        group_counts = np.maximum(np.add.reduceat(1 * is_group, roots)[datasets], _MIN_GROUP_COUNT)
        for exponent, members in group_by_label(np.frexp(group_counts - 1)[1]):
            selected = datasets[members]
            fit_indices = (selected[:, None] * self._m + np.arange(self._m)).ravel()
            fits = fit_groups(
                self._design,
                self._local,
                fit_indices,
                group_of_row,
                2**exponent,
                self._unit_of_row,
                score_scales,
            )
            for message in set(fits.status[~fits.is_fitted]):
                failed = fit_indices[~fits.is_fitted & (fits.status == message)] // self._m
                self._statuses.record_error(
                    np.isin(np.arange(len(roots)), failed), f"in the confirmation data, {message}"
                )
            is_selected = (
                np.isin(self._dataset_of_node, selected) & ~self._statuses.failed[self._dataset_of_node]
            )
            is_deepest = (tree_depths == depth)[self._dataset_of_node] & (nodes.size == 1)
            comparer = NodeComparer(
                fits,
                selected.searchsorted(self._dataset_of_node),
                group_of_node,
                self._sizes,
                len(self._local),
                self._options,
            )
            self._estimate_nodes(
                comparer,
                np.flatnonzero(is_selected & (is_deepest | ((nodes.depth == depth) & (nodes.size > 1)))),
            )
            self._test_splits(
                comparer, np.flatnonzero(is_selected & (nodes.depth == depth - 1) & (nodes.size > 1))
            )
            self._test_leaves(comparer, np.flatnonzero(is_selected & is_deepest & self._is_testable))

    def _estimate_nodes(self, comparer: NodeComparer, indices: np.ndarray) -> None:
        contrasts = comparer.compute_contrasts(indices[:, None], indices, np.eye(len(self._local)))
        columns = pool_each(contrasts, self._options.level)
        for name, values in self._estimates.items():
            values[indices] = columns["contrast" if name == "estimate" else name]

    def _build_differences(self, group_count: int) -> np.ndarray:
        """The tested coefficients of each later group less those of the first."""
        groups = np.column_stack([-np.ones(group_count - 1), np.eye(group_count - 1)])
        return np.kron(groups, np.eye(len(self._local))[self._tested])

    def _test_splits(self, comparer: NodeComparer, inner: np.ndarray) -> None:
        children = np.column_stack([inner + 1, self._nodes.get_right_children()[inner]])
        is_large = self._sizes.row_counts[children].min((1, 2)) >= self._options.min_node
        self._splits["note"][inner] = np.where(
            is_large, "too few clusters", f"fewer than {self._options.min_node} rows on a side"
        )
        is_testable = self._is_testable[children].all(1)
        inner = inner[is_testable]
        contrasts = comparer.compute_contrasts(children[is_testable], inner, self._build_differences(2))
        columns = pool_each(contrasts, self._options.level)
        for name, values in self._contrasts.items():
            values[inner] = columns[name]
        # The table of splits shows the strongest difference, and the intercept's only if there is no other.
        strength = np.nan_to_num(abs(columns["contrast"] / columns["se"]), nan=-2)
        strongest = np.where(
            self._has_intercept & (self._tested == 0), np.minimum(strength, -1), strength
        ).argmax(1)
        shown = {name: values[np.arange(len(inner)), strongest] for name, values in columns.items()}
        joint = pool_jointly(contrasts)
        if len(self._tested) == 1:
            joint["p"] = shown["p"]
        assign_rows(self._splits, inner, shown | joint | {"level": self._tested[strongest]})

    def _test_leaves(self, comparer: NodeComparer, leaves: np.ndarray) -> None:
        counts = self._omnibus["leaves"][self._dataset_of_node[leaves]]
        for count in np.unique(counts[counts > 1]).tolist():
            groups = leaves[counts == count].reshape(-1, count)
            datasets = self._dataset_of_node[groups[:, 0]]
            if (count - 1) * len(self._tested) > MAX_PARAMETERS:
                self._omnibus["note"][datasets] = f"over {MAX_PARAMETERS} parameters"
                continue
            contrasts = comparer.compute_contrasts(
                groups, self._nodes.get_roots()[datasets], self._build_differences(count)
            )
            assign_rows(self._omnibus, datasets, pool_jointly(contrasts))

    def _assemble_tables(self) -> dict[str, Table]:
        nodes = self._nodes
        is_ok = ~self._statuses.failed[self._dataset_of_node]
        inner = np.flatnonzero(is_ok & (nodes.size > 1))
        sizes = {
            "n": self._sizes.row_counts.mean(1),
            "clusters": self._sizes.unit_counts.mean(1),
            "node": np.arange(len(is_ok)),
        }

        def select(table: Table, rows: np.ndarray) -> Table:
            return {name: values[rows] for name, values in table.items()}

        def expand_terms(table: Table, indices: np.ndarray, terms: np.ndarray) -> Table:
            by_node = select(sizes | {"tested": self._is_testable}, indices.repeat(len(terms)))
            return (
                by_node
                | {name: values[indices].ravel() for name, values in table.items()}
                | {"level": np.tile(terms * 1.0, len(indices))}
            )

        del self._splits["reference"]
        tables = {
            "omnibus": select(self._omnibus | select(sizes, nodes.get_roots()), ~self._statuses.failed),
            "splits": select(self._splits | sizes, inner),
            "contrasts": expand_terms(self._contrasts, inner, self._tested),
            "nodes": expand_terms(self._estimates, np.flatnonzero(is_ok), np.arange(len(self._local))),
        }
        return {
            name: table | {"outcome": np.zeros(len(table["node"]), int)} for name, table in tables.items()
        }
