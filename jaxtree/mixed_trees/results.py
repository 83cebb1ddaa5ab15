"""A fitted GLMM tree, and the trees of a batch."""

import math
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

import numpy as np
import pandas as pd

from jaxtree.data.arguments import check_flag
from jaxtree.data.batch import Batch, Datasets, FrameOrBatch
from jaxtree.data.columns import Column, Variable
from jaxtree.data.plots import plot_result
from jaxtree.data.results import BatchPredictions, FramePredictions
from jaxtree.data.sql import use_dialect
from jaxtree.data.statuses import OK
from jaxtree.mixed.design import Leaves
from jaxtree.mixed.inference import compute_variance_columns
from jaxtree.mixed.resizing import Sizes
from jaxtree.mixed.results import MixedModel
from jaxtree.mixed.simulation import Coefficients
from jaxtree.mixed.summary import format_coefficients, format_variances
from jaxtree.mixed_trees.leaf_fits import LEAF_COLUMN, fit_trees, number_leaves
from jaxtree.mixed_trees.model import MixedNodeModels, attach_mixed_estimates
from jaxtree.model_based.results import ModelTree, ModelTreeFits
from jaxtree.model_based.sql import write_model_sql
from jaxtree.tree.branches import count_retained_rows
from jaxtree.tree.fitting import GrownTrees
from jaxtree.tree.nodes import Nodes
from jaxtree.tree.routing import find_leaves
from jaxtree.tree.tree import predict_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _WithLeaves:
    """New data, and the leaf of each row as one more column."""

    def __init__(self, data: Datasets, nodes: Nodes, variables: tuple[Variable, ...]) -> None:
        self._data = data
        self.lengths = data.lengths
        self.columns: Collection[str] = [*data.columns, LEAF_COLUMN]
        last_nodes = find_leaves(nodes, variables, data, np.zeros(len(data.lengths)))
        self._leaf = np.where(nodes.size == 1, number_leaves(nodes), np.nan)[last_nodes]

    def column(self, name: str, *, training: bool = False) -> Column:
        return Column(Variable(name), self._leaf) if name == LEAF_COLUMN else self._data.column(name)


class LeafModel(MixedModel):
    """A GLMM tree's mixed model. It finds the leaves of new rows by itself."""

    def __init__(self, nodes: Nodes, model: MixedNodeModels) -> None:
        _, design, estimates, _ = model.fits[0]
        dataset = model.dataset or 0
        assert design.model.leaves
        labels = [f"node {leaf + 1}" for leaf in np.flatnonzero(nodes.size == 1)]
        labels += [""] * (len(design.model.leaves.labels) - len(labels))
        design = design.with_leaves(
            Leaves(LEAF_COLUMN, tuple(labels), design.model.leaves.local), design.sources[LEAF_COLUMN]
        )
        design.sources |= {column.variable.name: column for column in model.design.training_data.predictors}
        index = pd.RangeIndex(design.lengths[dataset]) if model.design.index is None else model.design.index
        super().__init__(design, estimates, dataset, index, model.digest_parts[0])
        self._nodes = nodes
        self._variables = model.predictors
        self._model = model

    def _build_completed(self, data: Datasets) -> Datasets:
        return data if LEAF_COLUMN in data.columns else _WithLeaves(data, self._nodes, self._variables)


class PooledLeafModel(LeafModel):
    """The mixed models of a tree's imputations, pooled. Its training rows are those of all imputations."""

    def _reject(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(
            "this refits or simulates one dataset, but the model is pooled over imputations; use "
            "coef_table() or the default confint(), or fit lmer to one completed frame"
        )

    simulate = bootstrap = _create_simulator = _refit_by_maximum_likelihood = _reject


def create_leaf_model(nodes: Nodes, model: MixedNodeModels) -> LeafModel:
    return (PooledLeafModel if model.design.imputation_count > 1 else LeafModel)(nodes, model)


class MixedTree(ModelTree):
    """A fitted GLMM tree. Its coefficients and predictions are those of its `mixed` model."""

    _model: MixedNodeModels  # pyrefly: ignore[bad-override-mutable-attribute]

    @cached_property
    def mixed(self) -> MixedModel:
        """The final mixed model, whose coefficients are named as in "node 3:(Intercept)"."""
        return create_leaf_model(self._nodes, self._model)

    @property
    def loglik(self) -> float:
        """The mixed model's; the restricted one for REML."""
        return self.mixed.loglik

    @property
    def n_parameters(self) -> int:
        """The mixed model's, and one for each split."""
        return self.mixed.n_parameters + self.n_leaves - 1

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with the mixed model's `n_rows` as the sample size."""
        return -2 * self.loglik + math.log(self.mixed.n_rows) * self.n_parameters

    @property
    def converged(self) -> bool:
        """Whether the growth ended by itself, and the mixed model reached a finite optimum."""
        return self.mixed.converged and not self._cut_short

    @property
    def icc(self) -> float:
        """The random effects' fraction of the variance that the tree and the global terms leave."""
        return self.mixed.icc

    @property
    def sigma(self) -> float:
        """The mixed model's residual standard deviation."""
        return self.mixed.sigma

    def ranef(self) -> pd.DataFrame:
        """Return the conditional modes of the random effects, with their conditional standard errors.

        Returns:
            The columns group, level, term, estimate and se.
        """
        return self.mixed.ranef()

    def varcorr(self) -> dict[str, pd.DataFrame]:
        """Return the covariances of the random effects.

        Returns:
            A matrix for each random term, by its name.
        """
        return self.mixed.varcorr()

    def family_table(self) -> pd.DataFrame:  # pyrefly: ignore[bad-override]
        """Return the family's further parameters, which all leaves share; see `ModelTree.family_table`.

        Returns:
            The columns estimate and se, indexed by parameter; empty if the family has none.
        """
        return self.mixed.family_table()

    def simulate(
        self, n: int = 1, seed: int = 0, *, coef: Coefficients | None = None, sizes: Sizes | None = None
    ) -> Batch:
        """Draw datasets from the tree: the fitted rows, with new random effects and responses.

        Args:
            n: The number of datasets.
            seed: A dataset depends only on this and its number.
            coef: Fixed effects to use in place of the estimates: a frame like `coef()`, or a dict with names
                such as "node 3:arm". A term's plain name sets it in every leaf.
            sizes: By grouping factor, the number of clusters, or a list with the rows of each cluster; with
                one factor, no dict is needed. The fitted clusters and rows are repeated or thinned evenly.

        Returns:
            The `n` datasets.

        Example:
            >>> tree = jt.lmertree("Reaction ~ 1 | Subject | Days", jt.datasets.sleepstudy())
            >>> batch = tree.simulate(10, coef={"(Intercept)": 300}, sizes={"Subject": 40})
        """
        return self.mixed.simulate(n, seed, coef=coef, sizes=sizes)

    def global_coef_table(self) -> pd.DataFrame:
        """Return the fixed effects that all leaves share.

        Returns:
            The columns of `coef_table`, indexed by term.
        """
        design = self._model.design
        shared = [x.name for j, x in enumerate(design.regression.x) if j not in design.local]
        return self.mixed.coef_table().filter(shared, axis=0)

    def predict(
        self, data: FrameOrBatch | None = None, type: str = "response", *, random: bool = True
    ) -> FramePredictions | BatchPredictions:
        """Predict each row by the mixed model.

        Args:
            data: A frame or a `Batch`. By default, the training rows that were not dropped.
            type: "response", "link", "node", or for a binomial or ordinal model "prob".
            random: Whether to add the random effects. New clusters get 0.

        Returns:
            For a frame, a series or frame with its index; for a `Batch`, an array (datasets, rows, ...).
        """
        if data is not None:
            return self._predict(data, type, random=random)
        design = self._model.design
        dataset = self._model.dataset or 0
        sources = [*design.regression.sources.values(), *design.training_data.predictors]
        columns = [design.regression.select_rows(column, dataset) for column in sources]
        batch = Batch._from_encoded(columns, design.lengths[[dataset]])
        predictions = predict_rows(
            self._nodes, self._model, self._get_ids(), np.zeros(1), batch, type, random=random
        )
        rows = design.regression.get_row_slice(slice(dataset, dataset + 1))
        is_used = design.regression.mark_valid_rows(dataset) & np.asarray(design.valid_row_mask)[rows]
        return predictions.set_axis(self.mixed._index)[is_used]

    def residuals(self, type: str | None = None) -> pd.Series:
        """Return the residuals of the mixed model.

        Args:
            type: "response" (the default of `lmertree`), "pearson" or "deviance" (that of `glmertree`).

        Returns:
            A value for each training row that reaches a leaf.
        """
        return self.mixed.residuals(type)

    def to_sql(
        self,
        type: str = "response",
        *,
        column: object = None,
        dialect: str = "sqlite",
        duration_unit: str | None = None,
        random: bool = True,
    ) -> str:
        """Write an SQL expression that gives what `predict` gives, with NULL for a missing value.

        Args:
            type: "response", "link", "node", or for a binomial or ordinal model "prob".
            column: For "prob", the level whose probability to write. The default lists all levels.
            dialect: "sqlite", "duckdb" or "postgresql".
            duration_unit: "ns", "us", "ms", "s" or "d", if the table holds durations as numbers.
            random: Whether to list each cluster's random effects. New clusters get 0.

        Returns:
            The expression.
        """
        modes = (
            [grouping_modes[0] for grouping_modes in self._model._collect_modes()]
            if check_flag("random", random)
            else []
        )
        coefficients = self._nodes.node_statistics["all_coefficients"]
        with use_dialect(dialect, duration_unit):
            return write_model_sql(self._nodes, self._model, coefficients, type, column, modes)

    def prune(
        self,
        nodes: int | Iterable[int] | str = (),
        *,
        alpha: float | None = None,
        maxdepth: int | None = None,
    ) -> Self:
        """Remove splits, and fit the mixed model again.

        Args:
            nodes: The ids of nodes to turn into leaves; or "aic" or "bic", to prune from the bottom.
            alpha: Also turn into leaves the nodes whose p-value is not below this.
            maxdepth: Also turn into leaves the nodes at this depth.

        Returns:
            A new tree, whose nodes are numbered afresh.
        """
        smaller = super().prune(nodes, alpha=alpha, maxdepth=maxdepth)._nodes
        design = self._model.design
        dataset = self._model.dataset or 0
        fits = fit_trees(design, smaller, np.array([dataset]))
        refitted = attach_mixed_estimates(design, smaller, np.array([dataset]), fits)
        return type(self)(
            refitted, MixedNodeModels(design, type(self), fits).select_dataset(dataset), self._dropped
        )

    def plot(self, kind: str = "tree", **options: Any) -> "Figure":
        """Draw the tree, or the diagnostics of its mixed model.

        Args:
            kind: "tree", "splits", "coefficients" or "observed", as for a `ModelTree`; or "ranef",
                "diagnostics", "residuals" or "clusters", as for a `MixedModel`.
            **options: "tree" takes `leaves` and `inner` (what those nodes show: "fit", "scatter", "growth",
                "effects", "summary" or "none"), `maxdepth` (the deepest level drawn) and `orientation`
                ("auto", "vertical" or "horizontal"). "splits" takes `node` (an id, a list of ids, or "inner")
                and `variable` (a name or a list of names). "observed" takes `data`, a frame of new rows.
                Every kind takes `ax`, `figsize`, `fontsize`, `title` and `labels`.

        Returns:
            The matplotlib figure.
        """
        return plot_result(self, kind, options)

    @property
    def _cut_short(self) -> bool:
        return bool(self._nodes.node_statistics["cut_short"].any())

    def _details(self) -> list[str]:
        fit = self._model.fits[0]
        shared = self.global_coef_table()
        lines = ["Global fixed effects:", *format_coefficients(shared), ""] if len(shared) else []
        lines += ["Random effects:", *format_variances(fit.design, fit.estimates.take(0))]
        lines += [f"ICC {self.icc:.3f}"] * (not np.isnan(self.icc))
        lines += [f"{name} {value:.5g}" for name, value in self.family_table()["estimate"].items()]
        lines += ["", *super()._details()]
        if count_retained_rows(self._nodes).any():
            lines.append(
                f"The mixed model covers the {self.mixed.n_rows:,} rows in the leaves; compare these "
                "criteria only with fits to the same rows."
            )
        return lines

    def _notes(self) -> list[str]:
        status = self._model.fits[0].estimates.status[0]
        shared = [n for n in self.mixed.aliased if not n.startswith("node ")]
        notes = {
            f"In the mixed model {status}.": status != OK,
            f"The leaves and the other terms determine {', '.join(shared)} (aliased).": shared,
            "The tree did not converge: it reached maxit, or the limit on its leaves.": self._cut_short,
        }
        return [*super()._notes(), *(note for note, applies in notes.items() if applies)]


class MixedTreeFits(ModelTreeFits):
    """One GLMM tree per dataset of a `Batch`."""

    _model: MixedNodeModels  # pyrefly: ignore[bad-override-mutable-attribute]

    def _get_mixed_models(self) -> dict[int, MixedModel]:
        """Return the mixed model of each dataset that was fitted, for `estimate_means`."""
        return {dataset: self[dataset].mixed for dataset in np.flatnonzero(self._status == OK).tolist()}

    def table(self) -> pd.DataFrame:
        """Summarise each tree and its mixed model.

        Returns:
            The columns of `ModelTreeFits.table`, and then sd_*, cor_*, sigma or the family's further
            parameters, converged and singular.
        """
        table = super().table()
        parts = []
        for datasets, design, estimates, _ in self._model.fits:
            columns = {
                "loglik": -estimates.deviance / 2,
                "converged": estimates.converged,
                "singular": estimates.singular,
            }
            parts.append(
                pd.DataFrame(columns | compute_variance_columns(design, estimates), datasets)[
                    estimates.fitted
                ]
            )
        mixed = pd.concat(parts) if parts else pd.DataFrame(columns=["loglik", "converged", "singular"])
        table = table.drop(columns="loglik").join(mixed.drop(columns=["converged", "singular"]))
        cut_short = np.logical_or.reduceat(self._nodes.node_statistics["cut_short"], self._roots)
        converged, singular = (
            mixed[name].reindex(table.index, fill_value=False).astype(bool)
            for name in ("converged", "singular")
        )
        unconverged = (self._status == OK) & (cut_short | ~converged)
        flags = table["flags"].where(~unconverged, (table["flags"] + ", unconverged").str.removeprefix(", "))
        return table.assign(flags=flags, converged=converged & ~cut_short, singular=singular)

    def family_table(self) -> pd.DataFrame:
        """Return every tree's `MixedTree.family_table`.

        Returns:
            The columns estimate and se, indexed by dataset and parameter.
        """
        return self._concatenate(lambda tree, _: cast(MixedTree, tree).family_table())

    def predict(self, batch: Batch, type: str = "response", *, random: bool = True) -> BatchPredictions:
        """Predict each dataset by its own tree.

        Args:
            batch: As many datasets as were fitted.
            type: "response", "link", "node", or for a binomial or ordinal model "prob".
            random: Whether to add the random effects. New clusters get 0.

        Returns:
            An array (datasets, rows, ...), or a list of arrays if the datasets differ in length.
        """
        return self._predict(batch, type, random=random)

    def _replace_nodes(self, nodes: Nodes, status: np.ndarray) -> Self:
        """The mixed models are fitted again."""
        design = self._model.design
        usable = np.flatnonzero(self._status == OK)
        fits = fit_trees(design, nodes.take_trees(usable), usable) if len(usable) else []
        nodes = attach_mixed_estimates(design, nodes, np.arange(len(status)), fits)
        return type(self)(GrownTrees(nodes, status, self._dropped), MixedNodeModels(design, MixedTree, fits))
