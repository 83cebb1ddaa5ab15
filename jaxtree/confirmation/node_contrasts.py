"""Pooled linear combinations of the coefficients that nodes have in a held-out model."""

from typing import NamedTuple

import numpy as np

from jaxtree.confirmation.comparisons import Table
from jaxtree.confirmation.group_fits import ALIAS_TOLERANCE, GroupFits
from jaxtree.confirmation.heteroscedasticity import clip_covariance
from jaxtree.confirmation.options import ConfirmationOptions
from jaxtree.confirmation.pooling import pool_estimates, pool_test

_NEGLIGIBLE_VARIANCE = 1e-12


class NodeSizes(NamedTuple):
    """Each field has the axes (nodes, imputations)."""

    row_counts: np.ndarray
    unit_counts: np.ndarray
    effective_unit_counts: np.ndarray  # Kish's, which is smaller for units of unequal sizes


class Contrasts(NamedTuple):
    estimates: np.ndarray  # (tests, M, contrasts); 0 where not estimable
    covariances: np.ndarray  # (tests, M, contrasts, contrasts)
    is_estimable: np.ndarray  # (tests, contrasts) in every imputation
    is_converged: np.ndarray  # (tests,)
    df: np.ndarray  # (tests,) with complete data


class NodeComparer(NamedTuple):
    """Linear combinations of the coefficients of nodes that are groups in `fits`."""

    fits: GroupFits  # M consecutive fits for each dataset
    dataset_of_node: np.ndarray  # an index among those datasets
    group_of_node: np.ndarray
    sizes: NodeSizes
    term_count: int
    options: ConfirmationOptions

    def compute_contrasts(self, groups: np.ndarray, ancestors: np.ndarray, matrix: np.ndarray) -> Contrasts:
        """Apply `matrix` to the coefficients of the nodes `groups` (tests, groups) below `ancestors`."""
        fits = self.fits
        m = self.sizes.row_counts.shape[1]
        fit_indices = self.dataset_of_node[groups[:, :1]] * m + np.arange(m)
        terms = self.group_of_node[groups][..., None] * self.term_count + np.arange(self.term_count)
        terms = terms.reshape(len(groups), 1, matrix.shape[1])
        vectors = (fit_indices[..., None], terms)
        matrices = (fit_indices[..., None, None], terms[..., None], terms[..., None, :])
        null_basis = fits.null_basis[vectors]
        is_aliased = abs(matrix @ null_basis) > ALIAS_TOLERANCE * (abs(matrix) @ abs(null_basis))
        is_estimable = ~is_aliased.any((1, 3))
        masked = (matrix * is_estimable[..., None])[:, None]
        estimates = (masked @ fits.coefficients[vectors][..., None])[..., 0]
        covariances = masked @ fits.model_covariance[matrices] @ masked.mT
        is_involved = (masked != 0).any(2)
        df = np.where(is_involved, fits.model_df[vectors], np.inf).min(2).mean(1)
        if not self.options.like_r:
            # Few units underestimate a robust covariance, and sparse outcomes can make it 0.
            robust = masked @ fits.robust_covariance[matrices] @ masked.mT
            variances = np.diagonal(covariances, axis1=2, axis2=3)
            padding = (
                np.eye(len(matrix)) * np.where(variances > 0, _NEGLIGIBLE_VARIANCE * variances, 1)[:, :, None]
            )
            covariances = clip_covariance(robust, covariances + padding, np.ones(fit_indices.shape))
            covariances *= (is_estimable[:, :, None] & is_estimable[:, None])[:, None]
            group_variances = np.diagonal(
                np.maximum(fits.model_covariance[matrices], fits.robust_covariance[matrices]),
                axis1=2,
                axis2=3,
            )
            df = self._compute_welch_df(groups, ancestors, group_variances.mean(1) * is_involved[:, 0])
        return Contrasts(estimates, covariances, is_estimable, fits.is_converged[fit_indices].all(1), df)

    def _compute_welch_df(
        self, groups: np.ndarray, ancestors: np.ndarray, variances: np.ndarray
    ) -> np.ndarray:
        """Satterthwaite's rule over the groups. They may share units, so their ancestor sets a limit."""
        row_counts, _, unit_counts = (sizes.mean(1) for sizes in self.sizes)
        node_df = np.minimum(unit_counts - 1, row_counts - self.term_count).clip(1)
        variances = variances.reshape(*groups.shape, self.term_count)
        fractions = variances / np.maximum(variances.sum(1, keepdims=True), 1e-300)
        instability = (fractions**2 / node_df[groups][..., None]).sum(1).max(1)
        return 1 / np.maximum(instability, 1 / node_df[ancestors])


def pool_each(contrasts: Contrasts, level: float) -> Table:
    """Rubin's rules for each contrast: arrays (tests, contrasts)."""
    estimates = np.where(contrasts.is_estimable[:, None], contrasts.estimates, np.nan)
    variances = np.diagonal(contrasts.covariances, axis1=2, axis2=3)
    pooled = pool_estimates(estimates.mT, variances.mT, contrasts.df[:, None])
    lower, upper = pooled.interval(level)
    return {
        "contrast": pooled.estimate,
        "se": pooled.se,
        "df": pooled.df,
        "lower": lower,
        "upper": upper,
        "p": pooled.p,
    }


def pool_jointly(contrasts: Contrasts) -> Table:
    test = pool_test(contrasts.estimates, contrasts.covariances, contrasts.df)
    conditions = [~contrasts.is_estimable.any(1), ~contrasts.is_converged]
    notes = ["the tested coefficients cannot be estimated", "the model did not converge"]
    return test._asdict() | {"note": np.select(conditions, notes, "")}
