"""The coefficients in the nodes of a model-based or GLMM tree."""

from functools import partial

import numpy as np
import scipy

from jaxtree.inference.calibration import estimate_inflation
from jaxtree.inference.estimates import NodeEstimates, NodeIntervals
from jaxtree.inference.model_ratios import compute_model_ratios
from jaxtree.inference.refitting import Refitter
from jaxtree.inference.terms import describe_coefficients
from jaxtree.mixed_trees.results import MixedTree
from jaxtree.model_based.results import ModelTree
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.inference import Calibration
from jaxtree.tree.term_labels import describe_expression

INTERCEPT = "(Intercept)"


class ModelEstimates(NodeEstimates[ModelTree]):
    @property
    def terms(self) -> list[str]:
        return list(self.tree._model.design.names)

    @property
    def has_logarithms(self) -> bool:
        return self.get_scale_names() is not None or not self.tree._model.design.likelihood.family

    def get_scale_names(self) -> tuple[str, str] | None:
        """Return the names of an exponentiated intercept and contrast; None if they are not logarithms."""
        design = self.tree._model.design
        family = design.likelihood.family
        if not family:
            return None
        if family.link == "identity":
            is_logged = design.regression.formula.responses[0].is_call("log")
            return ("geometric mean", "ratio of geometric means") if is_logged else None
        if family.link == "log":
            is_count = family.name in ("poisson", "negative_binomial")
            noun = "risk" if family.name == "binomial" else "rate" if is_count else "mean"
            return noun, f"{noun} ratio"
        return {"logit": ("odds", "odds ratio"), "cloglog": ("cumulative hazard", "hazard ratio")}.get(
            family.link
        )

    def describe_terms(self, names: DisplayNames, exponentiate: bool = False) -> list[str]:
        design = self.tree._model.design
        family = design.likelihood.family
        scale_names = self.get_scale_names()
        if scale_names and exponentiate:
            intercept = scale_names[0].capitalize()
        elif family and family.link == "identity" and not scale_names:
            intercept = "Mean"
        else:
            intercept = f"Log {scale_names[0]}" if scale_names else "Intercept"
        if design.regression.is_ordinal:
            intercept += f" of {self._describe_lowest_threshold(names)}"
        labels = describe_coefficients(design.regression, names, intercept, self.tree._model.dataset or 0)
        return [labels.get(term) or names.get_name(term) for term in self.terms]

    def _describe_lowest_threshold(self, names: DisplayNames) -> str:
        """Return the event whose log odds are the intercept of an ordinal model."""
        regression = self.tree._model.design.regression
        name = describe_expression(regression.formula.responses[0], names)
        if self.tree.flags.str.contains("truncated").any():
            return f"{name} above the subgroup's lowest level"
        return f"{name} above {names.get_value(regression.responses[0].variable, 0.0)}"

    def get_estimates(self) -> np.ndarray:
        node_statistics = self.tree._nodes.node_statistics
        is_undefined = node_statistics["aliased"] | self._mark_confounded()
        return np.where(is_undefined, np.nan, node_statistics["coefficients"])

    def _mark_confounded(self) -> np.ndarray:
        """Return the mask of the coefficients that absorb a term that is aliased in a node, not in the root.

        In a node that lacks the reference level A, the coefficient of B compares it with C, not with A.
        """
        tree = self.tree
        node_statistics = tree._nodes.node_statistics
        is_aliased = node_statistics["aliased"]
        has_new_alias = (is_aliased & ~is_aliased[0]).any(1, keepdims=True)
        is_in_null_space = np.zeros(is_aliased.shape, bool)
        if "null_spaces" in node_statistics:  # a format 1 file lacks them
            is_in_null_space = (node_statistics["null_spaces"] != 0).any(2)
        elif isinstance(tree, MixedTree) and has_new_alias.any():
            is_in_null_space[self.leaves] = _mark_mixed_null_space(tree)
        return has_new_alias & is_in_null_space

    def get_standard_errors(self) -> np.ndarray:
        """Return the conditional standard errors: (nodes, terms)."""
        return self.tree._nodes.node_statistics["se"]

    def _count_rows(self) -> float:
        design = self.tree._model.design
        return design.lengths[self.tree._model.dataset or 0] // design.imputation_count

    def _get_plain_df(self) -> np.ndarray:
        df = self.tree._nodes.node_statistics["t_df"]
        return np.array(np.broadcast_to(df.reshape(len(df), -1), (len(df), len(self.terms))), float)

    def _compute_scale(self, refitter: Refitter) -> tuple[np.ndarray, np.ndarray]:
        compute_ratios = partial(compute_model_ratios, refitter, self.terms)
        return estimate_inflation(self.tree, refitter, compute_ratios, len(self.terms)), self._get_plain_df()

    def _compute_intervals(self, calibration: Calibration, level: float) -> NodeIntervals:
        estimate = self.get_estimates()
        se = calibration.scale * self.get_standard_errors()
        margin = scipy.special.stdtrit(calibration.df, (1 + level) / 2) * se
        p_value = 2 * scipy.special.stdtr(calibration.df, -abs(estimate) / np.where(se > 0, se, np.nan))
        return NodeIntervals(estimate, estimate - margin, estimate + margin, p_value)


def _mark_mixed_null_space(tree: MixedTree) -> np.ndarray:
    """Return the mask of the coefficients in the null space of the mixed model: (leaves, terms)."""
    digest = tree.mixed._digest
    is_in_null_space = (digest.null_spaces[0] != 0).any(1)
    return digest.design.arrange_by_leaf(is_in_null_space)[: tree.n_leaves, tree._model.design.local]
