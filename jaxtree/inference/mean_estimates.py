"""The means, proportions and survival curves in the nodes of a tree with constant leaves."""

from abc import abstractmethod
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy

from jaxtree.conditional.imputed_model import ImputedTree
from jaxtree.conditional.results import ConditionalTree
from jaxtree.conditional.survival import SurvivalCurves
from jaxtree.data.columns import Variable
from jaxtree.inference.calibration import estimate_inflation
from jaxtree.inference.estimates import NodeEstimates, NodeIntervals
from jaxtree.inference.mean_ratios import Outcome, compute_group_means, compute_mean_ratios
from jaxtree.inference.refitting import Refitter
from jaxtree.inference.resampling import TrainingSample
from jaxtree.multibinary.results import MultibinaryTree
from jaxtree.stats.proportions import compute_wilson_interval
from jaxtree.stats.rubin import rubin
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.inference import Calibration
from jaxtree.tree.term_labels import add_term_labels
from jaxtree.tree.tree import Tree


class MeanEstimates[T: Tree](NodeEstimates[T]):
    """Each term is the mean of an `Outcome`."""

    @property
    @abstractmethod
    def outcomes(self) -> list[tuple[Variable, Outcome]]:
        """Each term's response and outcome."""

    @abstractmethod
    def get_standard_errors(self) -> np.ndarray:
        """Return the conditional standard errors of the numeric terms: (nodes, terms)."""

    @property
    def terms(self) -> list[str]:
        names = DisplayNames()
        return [_describe_outcome(response, outcome, names) for response, outcome in self.outcomes]

    @property
    def is_proportion(self) -> np.ndarray:
        return np.array([outcome.level_code is not None for _, outcome in self.outcomes])

    def describe_terms(self, names: DisplayNames, exponentiate: bool = False) -> list[str]:
        names = add_term_labels(names, dict.fromkeys(response for response, _ in self.outcomes))
        return [
            "Mean " * (outcome.level_code is None) + _describe_outcome(response, outcome, names)
            for response, outcome in self.outcomes
        ]

    def _get_plain_df(self) -> np.ndarray | None:
        return np.where(self.is_proportion, np.inf, self.sizes[:, None] - 1.0)

    @np.errstate(divide="ignore", invalid="ignore")
    def _compute_intervals(self, calibration: Calibration, level: float) -> NodeIntervals:
        mean = self.get_estimates()
        multiplier = scipy.special.stdtrit(calibration.df, (1 + level) / 2) * calibration.scale
        margin = multiplier * self.get_standard_errors()
        wilson_limits = compute_wilson_interval(mean, self.sizes[:, None], multiplier)
        lower, upper = np.where(self.is_proportion, wilson_limits, [mean - margin, mean + margin])
        return NodeIntervals(mean, lower, upper, np.full(mean.shape, np.nan))

    def _compute_scale(self, refitter: Refitter) -> tuple[np.ndarray, np.ndarray]:
        sample = refitter.sample
        weights = str(refitter.options["weights"]) if refitter.options.get("weights") else None
        # Weights that are not counts leave the rows as the independent units.
        is_robust = bool(sample.cluster or (weights and not sample.case_weights))
        outcomes = [outcome for _, outcome in self.outcomes]
        compute_ratios = partial(compute_mean_ratios, outcomes, weights, is_robust)
        scale = estimate_inflation(self.tree, refitter, compute_ratios, len(outcomes))
        df = np.where(self.is_proportion, np.inf, self.sizes[:, None] - 1.0)
        if is_robust or sample.copy_count > 1:
            for term, outcome in enumerate(outcomes):
                design_effect, df[:, term] = self._compute_design_effect(sample, outcome, weights, is_robust)
                scale[:, term] *= np.sqrt(design_effect)
        return scale, df

    @np.errstate(divide="ignore", invalid="ignore")
    def _compute_design_effect(
        self, sample: TrainingSample, outcome: Outcome, weights: str | None, is_robust: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the factor by which clusters and imputation raise each node's variance, and its `df`."""
        units = sample.cluster_codes[sample.cluster] if sample.cluster else np.arange(sample.row_count)
        statistics = np.full((5, len(self.sizes), sample.copy_count), np.nan)
        for copy in range(sample.copy_count):
            values = outcome.get_values(sample.values[outcome.column][copy])
            row_weights = sample.values[weights][copy] if weights else np.ones(len(values))
            for is_at_depth, nodes in self._group_rows_by_depth(sample, copy):
                means = compute_group_means(
                    values, row_weights, nodes, len(self.sizes), units if is_robust else None
                )
                statistics[:, is_at_depth, copy] = np.array(means)[:, is_at_depth]
        _, mean, variance, design_effect, df = statistics
        if sample.copy_count == 1:
            return design_effect[:, 0], df[:, 0]
        pooled = rubin(mean, variance * design_effect, df.mean(1))
        is_constant = pooled.se == 0
        design_effect = np.where(is_constant, 1, pooled.se**2 / variance.mean(1))
        return design_effect, np.where(is_constant, df.mean(1), pooled.df)


class ConditionalEstimates(MeanEstimates[ConditionalTree]):
    @cached_property
    def outcomes(self) -> list[tuple[Variable, Outcome]]:
        return [
            (response, Outcome(response.name, code))
            for response in self.tree._model.responses
            for code in (range(len(response.levels)) if response.categorical else [None])
        ]

    def get_estimates(self) -> np.ndarray:
        means = [mean for _, mean, _ in self.tree._model.list_outcomes(self.tree._nodes.node_statistics)]
        return np.column_stack(means)[self._is_shown]

    def get_standard_errors(self) -> np.ndarray:
        root_sum_of_squares = self.tree._nodes.node_statistics["deviation"][
            self._is_shown, : len(self.outcomes)
        ]
        sizes = self.sizes[:, None]
        return root_sum_of_squares / np.sqrt(np.where(sizes > 1, sizes * (sizes - 1.0), np.nan))

    def _get_plain_df(self) -> np.ndarray | None:
        is_dependent = self.tree._model.design.clustered or isinstance(self.tree, ImputedTree)
        has_fractional_weights = (self.sizes % 1).any()
        return None if is_dependent or has_fractional_weights else super()._get_plain_df()


class SurvivalBand(NamedTuple):
    """A node's Kaplan-Meier curve, with pointwise limits."""

    time: np.ndarray
    at_risk: np.ndarray
    events: np.ndarray
    survival: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def compute_median(self, limit: np.ndarray) -> float:
        """Return the median time of the curve `limit`, which is `lower` or `upper`."""
        # A lower limit can rise at an early step, but a median depends on its first crossing.
        survival = np.minimum.accumulate(limit)
        curve = SurvivalCurves(np.array([len(self.time)]), self.time, self.at_risk, self.events, survival)
        return float(curve.compute_quantiles(np.array([0.5]))[0, 0])


class SurvivalEstimates(ConditionalEstimates):
    """The calibration is that of the mean log-rank score, on which the tree was grown."""

    @property
    def terms(self) -> list[str]:
        return ["median"]

    def describe_terms(self, names: DisplayNames, exponentiate: bool = False) -> list[str]:
        return [f"Median {names.get_name(self.tree._model.design.formula.responses[0])}"]

    def get_estimates(self) -> np.ndarray:
        return self.tree._nodes.node_statistics["median"][self._is_shown, None]

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def compute_band(self, node: int, scale: float, level: float = 0.95) -> SurvivalBand:
        """Return the band of a `node`, from Greenwood's error times `scale` on the log-log scale."""
        curve = self.tree.survival(node + 1).droplevel("node")
        copy_count = self.tree.m if isinstance(self.tree, ImputedTree) else 1
        at_risk = curve["at_risk"].to_numpy() / copy_count
        events = curve["events"].to_numpy() / copy_count
        survival = curve["survival"].to_numpy()
        se = np.sqrt((events / (at_risk * (at_risk - events))).cumsum()) / -np.log(survival)
        factor = np.exp(scipy.special.ndtri((1 + level) / 2) * scale * se)
        lower = survival**factor
        # Once the curve has fallen to 0, its upper limit stays at the last one that was defined.
        upper = np.fmin.accumulate(np.where(survival > 0, survival ** (1 / factor), 1))
        lower = np.where(survival > 0, lower, 0)
        return SurvivalBand(curve.index.to_numpy(), at_risk, events, survival, lower, upper)

    def _compute_intervals(self, calibration: Calibration, level: float) -> NodeIntervals:
        """Brookmeyer and Crowley's interval: the times at which the band includes one half."""
        limits = np.empty((2, len(self.sizes), 1))
        for node, scale in enumerate(calibration.scale[:, 0]):
            band = self.compute_band(node, scale, level)
            limits[:, node, 0] = [band.compute_median(limit) for limit in (band.lower, band.upper)]
        return NodeIntervals(self.get_estimates(), limits[0], limits[1], np.full(limits[0].shape, np.nan))


class MultibinaryEstimates(MeanEstimates[MultibinaryTree]):
    @cached_property
    def outcomes(self) -> list[tuple[Variable, Outcome]]:
        responses = (column.variable for column in self.tree._model.design.training_data.responses)
        return [(Variable(v.name, definition=v.definition), Outcome(v.name, 1)) for v in responses]

    def get_estimates(self) -> np.ndarray:
        return self.tree.incidence(inner=True).to_numpy()

    def get_standard_errors(self) -> np.ndarray:
        return np.full((len(self.sizes), len(self.outcomes)), np.nan)


def _describe_outcome(response: Variable, outcome: Outcome, names: DisplayNames) -> str:
    name = names.get_name(response.name)
    if outcome.level_code is None or not response.categorical:
        return name
    return f"{name}: {names.get_value(response, outcome.level_code)}"
