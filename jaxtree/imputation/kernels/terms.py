"""Forward selection of the product and step terms that keep subgroups in an imputation model.

Each round screens every predictor against every partner (the constant, a predictor or an earlier term), and
fits the best pair exactly: as a product, and as a step in the predictor with its product. The round accepts
one or stops, at random, with probabilities that follow penalised likelihoods, so that the imputations carry
the uncertainty of the selection. Additive data therefore get additive models.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxtree.imputation.kernels.cluster_sums import Clusters
from jaxtree.imputation.kernels.linear_draws import prepend_intercept
from jaxtree.imputation.kernels.two_level_linear import draw_variance_ratio
from jaxtree.ops.linalg import compute_scaled_inverse_root
from jaxtree.ops.prng import fold_in, split, uniform

_MAX_CANDIDATES = 64  # predictors that may enter terms: those most correlated with the response
_MAX_SELECTION_ROWS = 1 << 15  # longer single-level data are thinned to this for the selection
_MAX_INDICATOR_RESPONSES = 6
_ROWS_PER_TERM = 15
_MAX_FACTOR = 5.0  # standard deviations; an outlier would otherwise be squared
_CUT_COUNT = 15
_CUT_SAMPLE_STEP = 4
_ALIAS_TOLERANCE = 1e-8
# Likelihood-ratio statistics that a term must reach, beyond twice the log of the number of its competitors.
_HIGHER_ORDER_PENALTY = 5.0
_STEP_PENALTY = 8.0
_STEP_PRODUCT_PENALTY = 12.0

Whitener = Callable[[Array], Array]  # a symmetric linear map over the rows, 0 outside the fitted ones


class TermTarget(NamedTuple):
    """The column for which terms are selected."""

    values: Float[Array, "rows"]
    fit_mask: Bool[Array, "rows"]
    indicator_count: Int[Array, ""]  # the number of levels that are modelled by log odds; 0 for a score
    is_per_cluster: Bool[Array, ""]  # the model has one row per cluster, which holds the terms' means
    max_term_count: Int[Array, ""]
    column_count: int  # the first predictors; any others are their cluster means


class _Pair(NamedTuple):
    """A factor and its partner."""

    factor_index: Array
    partner_index: Array  # among the factors and then the terms
    bounds: Array  # (2,) of the factor


class _Definition(NamedTuple):
    """How a term is computed from the factors and the earlier terms."""

    pair: _Pair
    cut: Array  # NaN for the factor itself, in place of a step
    is_product: Array


class _Scaling(NamedTuple):
    mean: Array
    scale: Array

    def apply(self, values: Array) -> Array:
        return (values - self.mean[..., None]) * self.scale[..., None]


class _State(NamedTuple):
    terms: Array  # (term capacity, rows), standardised; unused ones are 0
    definitions: tuple[_Definition, _Scaling]  # of each term
    basis: Array  # (1 + predictors + term capacity, rows): the whitened model matrix, orthonormal
    term_count: Array
    level: Array  # of the indicator that is the current response
    round_index: Array


class _Cut(NamedTuple):
    pass_count: Array
    rank: Array  # a fractional index into the factor's quantiles
    value: Array
    step_gain: Array  # likelihood-ratio statistics
    product_gain: Array


def select_terms(
    key: Array,
    predictors: Float[Array, "predictors rows"],
    target: TermTarget,
    clusters: Clusters | None,
    capacity: int,
    is_cpu: bool,
) -> Float[Array, "terms rows"]:
    """Return `capacity` extra predictors for all rows. Those that were not selected are 0."""
    stride = 1 if clusters else -(-predictors.shape[1] // _MAX_SELECTION_ROWS)
    target = target._replace(values=target.values[::stride], fit_mask=target.fit_mask[::stride])
    selector = _Selector(key, predictors[:, ::stride], target, clusters, capacity, is_cpu)
    state = lax.while_loop(selector.is_unfinished, selector.run_round, selector.create_state(capacity))
    if stride == 1:
        return state.terms
    factors = selector.compute_factors(predictors)

    def compute_all_rows(slot: Array, terms: Array) -> Array:
        definition, scaling = jax.tree.map(lambda array: array[slot], state.definitions)
        return terms.at[slot].set(scaling.apply(_compute_term(definition, factors, terms)))

    return lax.fori_loop(0, state.term_count, compute_all_rows, jnp.zeros((capacity, predictors.shape[1])))


def _read_pair(pair: _Pair, factors: Array, terms: Array) -> tuple[Array, Array]:
    factor = factors[pair.factor_index].clip(*pair.bounds)
    term = terms[jnp.maximum(pair.partner_index - len(factors), 0)].clip(-_MAX_FACTOR, _MAX_FACTOR)
    partner = jnp.where(pair.partner_index < len(factors), factors[pair.partner_index], term)
    return factor, jnp.where(pair.partner_index == pair.factor_index, factor, partner)


def _compute_term(definition: _Definition, factors: Array, terms: Array) -> Array:
    factor, partner = _read_pair(definition.pair, factors, terms)
    shape = jnp.where(jnp.isnan(definition.cut), factor, factor > definition.cut)
    return shape * jnp.where(definition.is_product, partner, 1)


class _Selector:
    def __init__(
        self,
        key: Array,
        predictors: Array,
        target: TermTarget,
        clusters: Clusters | None,
        capacity: int,
        is_cpu: bool,
    ) -> None:
        self._is_cpu = is_cpu
        self._key, sample_key, ratio_key = split(key, 3)
        self._indicator_count = target.indicator_count
        self._mask = target.fit_mask
        self._values = target.values
        self._row_count = jnp.maximum(self._mask.sum(), 1)
        self._scaling = self._fit_scaling(predictors)
        design = self._apply_mask(prepend_intercept(self._scaling.apply(predictors)))
        self._unweighted_basis, rank = _orthonormalise(design)
        self._whiten: Whitener = self._apply_mask
        self._base_basis = self._unweighted_basis
        unit_count = self._row_count
        if clusters:
            self._whiten, unit_count = self._make_cluster_whitener(ratio_key, clusters, target.is_per_cluster)
            self._base_basis, rank = _orthonormalise(self._whiten(design))
        self._df = unit_count - rank
        self._units_per_row = unit_count / self._row_count.astype(float)
        self._max_term_count = jnp.minimum(target.max_term_count, self._df // _ROWS_PER_TERM)

        # Cluster means would otherwise quadruple the pairs against which a product of columns competes.
        self._is_secondary = (np.arange(len(predictors)) >= target.column_count) & ~target.is_per_cluster
        self._candidates: Array | slice = slice(None)
        if len(predictors) > _MAX_CANDIDATES:
            self._candidates = lax.top_k(abs(design[1:] @ self._values), _MAX_CANDIDATES)[1]
            self._is_secondary = self._is_secondary[self._candidates]
        self._factors = self.compute_factors(predictors)
        sample_size = (_CUT_COUNT + 1) * _CUT_SAMPLE_STEP + 1
        ranks = (uniform(sample_key, np.arange(sample_size)) * self._row_count).astype(np.int32)
        sample = jnp.searchsorted(self._mask.cumsum(dtype=np.int32), ranks, side="right")
        self._quantiles = jnp.sort(self._factors[:, sample])[:, ::_CUT_SAMPLE_STEP]  # the cuts and both ends
        # (factors, rows): the number of the factor's cuts below each value
        self._bins = jnp.zeros(design.shape[1], np.int32)
        for index in range(1, _CUT_COUNT + 1):  # unrolled, so that XLA makes one pass
            self._bins += self._factors > self._quantiles[:, index, None]
        self._step_variances = self._compute_step_variances()
        varies = (self._factors != 0).any(1)
        primary_count = jnp.maximum((varies & ~self._is_secondary).sum(), 1).astype(float)
        self._single_penalty = 2 * jnp.log(jnp.maximum(varies.sum(), 1).astype(float))
        self._pair_penalty = 2 * jnp.log(primary_count * (primary_count + 1) / 2)
        # (factors, partners): all but the products of two different primary factors
        is_other = jnp.pad(self._is_secondary, (0, capacity), constant_values=True)
        self._is_penalised = (
            self._is_secondary[:, None] | is_other | np.eye(len(varies), len(is_other), dtype=bool)
        )

    def compute_factors(self, predictors: Array) -> Array:
        return self._scaling.apply(predictors)[self._candidates].clip(-_MAX_FACTOR, _MAX_FACTOR)

    def create_state(self, capacity: int) -> _State:
        indices = jnp.zeros(capacity, np.int32)
        zeros = jnp.zeros(capacity)
        definitions = _Definition(_Pair(indices, indices, jnp.zeros((capacity, 2))), zeros, zeros > 0)
        return _State(
            terms=jnp.zeros((capacity, len(self._mask))),
            definitions=(definitions, _Scaling(zeros, zeros)),
            basis=jnp.pad(self._base_basis, ((0, capacity), (0, 0))),
            term_count=jnp.int32(0),
            level=jnp.int32(0),
            round_index=jnp.int32(0),
        )

    def is_unfinished(self, state: _State) -> Array:
        response_count = self._indicator_count.clip(1, _MAX_INDICATOR_RESPONSES)
        return (state.level < response_count) & (state.term_count < self._max_term_count)

    def run_round(self, state: _State) -> _State:
        keys = split(fold_in(self._key, state.round_index), 2)
        residuals = _project_out(self._whiten(self._compute_response(state.level)), state.basis)
        partners = jnp.concatenate([self._factors, state.terms.clip(-_MAX_FACTOR, _MAX_FACTOR)])
        factor_index, partner_index, is_single = self._screen(keys[0], partners, residuals)
        # A term of higher order says little about values beyond the fitted ones, so it ends there.
        is_higher_order = (factor_index == partner_index) | (partner_index >= len(self._factors))
        fitted_values = self._apply_mask(self._factors[factor_index])
        fitted_range = jnp.stack([fitted_values.min(), fitted_values.max()])
        bounds = jnp.where(is_higher_order, fitted_range, np.array([-np.inf, np.inf]))
        pair = _Pair(factor_index.astype(np.int32), partner_index.astype(np.int32), bounds)
        factor, partner = _read_pair(pair, self._factors, state.terms)
        pair_penalties = (
            self._pair_penalty
            + _HIGHER_ORDER_PENALTY * self._is_penalised[factor_index, partner_index]
            + np.array([0, _STEP_PRODUCT_PENALTY])
        )
        penalties = jnp.where(
            is_single, jnp.array([np.inf, self._single_penalty + _STEP_PENALTY]), pair_penalties
        )
        quantiles = self._quantiles[factor_index]
        cut, is_accepted = self._choose_shape(
            keys[1], factor, quantiles, jnp.where(is_single, 1, partner), penalties, residuals, state
        )

        def append_term(index: Array, state: _State) -> _State:
            return self._append_term(state, _Definition(pair, cut, is_product=index == 1))

        extended = lax.fori_loop(0, is_accepted * (2 - is_single), append_term, state)
        level = state.level + (extended.term_count == state.term_count)
        return extended._replace(level=level, round_index=state.round_index + 1)

    def _apply_mask(self, values: Array) -> Array:
        return jnp.where(self._mask, values, 0)

    def _fit_scaling(self, values: Array) -> _Scaling:
        """What gives each vector mean 0 and variance 1 in the fitted rows."""
        weights = self._mask / self._row_count.astype(float)
        mean = values @ weights
        variance = (values - mean[..., None]) ** 2 @ weights
        return _Scaling(mean, jnp.where(variance > _ALIAS_TOLERANCE**2, lax.rsqrt(variance), 0))

    def _compute_response(self, level: Array) -> Array:
        """An indicator is taken less its probability under the linear discriminant, which is additive in
        the log odds. The curvature of the link would otherwise be selected as terms."""
        indicator = self._apply_mask(self._values == level).astype(float)
        residuals = _project_out(indicator, self._unweighted_basis)
        prevalence = (indicator.sum() + 0.5) / (self._row_count + 1)
        variance = (residuals**2).sum() / self._row_count + _ALIAS_TOLERANCE
        midpoint = 0.5 + (prevalence - 0.5) * variance / (prevalence * (1 - prevalence))
        log_odds = jnp.log(prevalence / (1 - prevalence)) + (indicator - residuals - midpoint) / variance
        return jnp.where(self._indicator_count > 0, indicator - jax.nn.sigmoid(log_odds), self._values)

    def _make_cluster_whitener(
        self, key: Array, clusters: Clusters, is_per_cluster: Array
    ) -> tuple[Whitener, Array]:
        """The map that makes a random-intercept model, or a regression of cluster means, an ordinary one.

        Also returns the number of independent units.
        """
        sizes = clusters.count_rows(self._mask)
        residuals = _project_out(
            self._apply_mask(self._compute_response(jnp.int32(0))), self._unweighted_basis
        )
        means = clusters.mean(residuals, self._mask)
        within_squares = (residuals**2).sum() - (sizes * means**2).sum()
        ratio = draw_variance_ratio(key, within_squares, means, sizes)
        divisor = jnp.maximum(sizes, 1)
        weights = jnp.where(is_per_cluster, lax.rsqrt(divisor), lax.rsqrt(1 + sizes * ratio) - 1) / divisor

        def whiten(values: Array) -> Array:
            between = clusters.expand(weights * clusters.sum(self._apply_mask(values)))
            return self._apply_mask(jnp.where(is_per_cluster, 0, values) + between)

        return whiten, jnp.where(is_per_cluster, (sizes > 0).sum(), self._row_count)

    def _sum_above_cuts(self, weights: Float[Array, "... rows"]) -> Float[Array, "factors cuts"]:
        """Sum `weights` over the rows where each factor exceeds each of its cuts."""
        weights = jnp.broadcast_to(weights, self._bins.shape)
        if not self._is_cpu:  # scatter-adds into few bins are slow there, and do not repeat
            return ((self._bins[:, None] > np.arange(_CUT_COUNT)[:, None]) * weights[:, None]).sum(2)
        cells = self._bins + (_CUT_COUNT + 1) * np.arange(len(self._bins), dtype=np.int32)[:, None]
        sums = jax.ops.segment_sum(weights.ravel(), cells.ravel(), len(cells) * (_CUT_COUNT + 1))
        return sums.reshape(len(cells), -1) @ np.tri(_CUT_COUNT + 1, _CUT_COUNT, -1)

    def _compute_step_variances(self) -> Array:
        """The sum of squares of each step that its own factor leaves unexplained; infinite if it is 0."""
        counts = self._sum_above_cuts(1.0 * self._mask)
        standardised = self._fit_scaling(self._factors).apply(self._factors)
        totals = self._sum_above_cuts(self._apply_mask(standardised))
        variances = counts - (counts**2 + totals**2) / self._row_count
        return jnp.where(variances > 0.5, variances, np.inf)

    def _screen(self, key: Array, partners: Array, residuals: Array) -> tuple[Array, Array, Array]:
        """The factor and partner with the best score statistic, and whether a step alone is better."""
        scores = self._whiten(residuals)
        factors = self._factors
        weighted = partners * scores
        products = (factors @ weighted.T) ** 2 / (factors**2 @ (weighted**2).T + _ALIAS_TOLERANCE)
        # A pair of predictors appears twice. Prefer the order in which the factor can have a step.
        has_steps = jnp.isfinite(self._step_variances).any(1, keepdims=True)
        tie_breaker = has_steps + uniform(key, np.arange(len(factors)))[:, None]
        products *= self._units_per_row * (1 + 1e-6 * tie_breaker)
        products -= _HIGHER_ORDER_PENALTY * self._is_penalised
        score_variance = (scores**2).sum() / self._row_count + _ALIAS_TOLERANCE**2
        steps = (self._sum_above_cuts(scores) ** 2 / self._step_variances).max(1) / score_variance
        steps *= self._units_per_row
        is_single = steps.max() - self._single_penalty - _STEP_PENALTY > products.max() - self._pair_penalty
        factor_index, partner_index = jnp.divmod(products.argmax(), len(partners))
        return jnp.where(is_single, steps.argmax(), factor_index), partner_index, is_single

    def _choose_shape(
        self,
        key: Array,
        factor: Array,
        quantiles: Array,
        partner: Array,
        penalties: Array,
        residuals: Array,
        state: _State,
    ) -> tuple[Array, Array]:
        """A step's cut, or NaN for the factor itself; and whether that beats adding nothing.

        The cut is drawn among the quantiles, then again between the neighbours of that one.
        """
        squares = (residuals**2).sum()
        offsets = np.arange(_CUT_COUNT) - _CUT_COUNT // 2
        noise = -2 * jnp.log(-jnp.log(uniform(key, np.arange(2 * _CUT_COUNT + 3))))

        product_penalty, step_penalty = penalties
        multipliers = jnp.stack([jnp.ones_like(residuals), partner])[:, None]

        def draw_cut(previous: _Cut) -> _Cut:
            ranks = previous.rank + offsets * jnp.where(previous.pass_count == 0, 1, 2 / (_CUT_COUNT + 1))
            lower = ranks.astype(np.int32)
            cuts = quantiles[lower] + (ranks - lower) * (quantiles[lower + 1] - quantiles[lower])
            steps = factor > jnp.append(cuts, 0)[:, None]
            shapes = jnp.where(np.arange(_CUT_COUNT + 1)[:, None] < _CUT_COUNT, steps, factor)
            explained = _compute_explained_squares(self._whiten(shapes * multipliers), residuals, state.basis)
            gains = -(self._df - state.term_count) * jnp.log(jnp.maximum(1 - explained / squares, 1e-12))
            best = (gains[:-1] + noise[:-3].reshape(2, -1)[previous.pass_count]).argmax()
            return _Cut(previous.pass_count + 1, ranks[best], cuts[best], gains[best], gains[-1])

        def needs_pass(cut: _Cut) -> Array:
            return cut.pass_count < 1 + (cut.step_gain > step_penalty / 2)

        start = _Cut(jnp.int32(0), jnp.float64(1 + _CUT_COUNT // 2), *jnp.zeros(3))
        _, _, cut, step_gain, product_gain = lax.while_loop(needs_pass, draw_cut, start)
        choice = (
            jnp.array([0, product_gain - product_penalty, step_gain - step_penalty]) + noise[-3:]
        ).argmax()
        return jnp.where(choice == 2, cut, np.nan), (choice > 0) & (squares > _ALIAS_TOLERANCE)

    def _append_term(self, state: _State, definition: _Definition) -> _State:
        """Add the term, unless the model spans it already or is full."""
        term = _compute_term(definition, self._factors, state.terms)
        scaling = self._fit_scaling(term)
        term = scaling.apply(term)
        whitened = self._whiten(term)
        direction = _project_out(whitened, state.basis)
        squares = (direction**2).sum()
        is_new = (squares > _ALIAS_TOLERANCE * self._row_count) & (state.term_count < self._max_term_count)
        slot = jnp.where(is_new, state.term_count, len(state.terms))
        return state._replace(
            terms=state.terms.at[slot].set(term, mode="drop"),
            definitions=jax.tree.map(
                lambda array, value: array.at[slot].set(value, mode="drop"),
                state.definitions,
                (definition, scaling),
            ),
            basis=state.basis.at[len(self._base_basis) + slot].set(
                direction * lax.rsqrt(squares), mode="drop"
            ),
            term_count=state.term_count + is_new,
        )


def _orthonormalise(design: Array) -> tuple[Array, Array]:
    """An orthonormal basis of the same span, with zeros for aliased vectors; and the rank."""
    squares = design @ design.T
    is_nonzero = jnp.diagonal(squares) > _ALIAS_TOLERANCE  # not rounding error
    root, rank = compute_scaled_inverse_root(squares * is_nonzero * is_nonzero[:, None])
    return root @ design, rank


def _project_out(values: Array, basis: Array) -> Array:
    return values - (basis @ values) @ basis


def _compute_explained_squares(pairs: Array, residuals: Array, basis: Array) -> Array:
    """By how much each pair of vectors (2, candidates, rows) would reduce the residual sum of squares."""
    vectors = pairs.reshape(-1, pairs.shape[-1])
    projections = vectors @ basis.T
    cross_product = vectors @ vectors.T  # on a CPU, faster than the reductions for its three diagonals
    unexplained = cross_product - projections @ projections.T
    totals = jnp.diagonal(cross_product).reshape(2, -1)
    variances = jnp.diagonal(unexplained).reshape(2, -1)
    covariance = jnp.diagonal(unexplained, pairs.shape[1])
    scores = (vectors @ residuals).reshape(2, -1)

    def invert(variance: Array, total: Array) -> Array:
        return jnp.where(variance > _ALIAS_TOLERANCE * (1 + total), 1 / variance, 0)

    first = invert(variances[0], totals[0])
    second = invert(variances[1] - covariance**2 * first, totals[1])
    return scores[0] ** 2 * first + (scores[1] - covariance * first * scores[0]) ** 2 * second
