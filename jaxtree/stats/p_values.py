"""Comparing variables by their p-values, on the log scale, where very strong effects still differ."""

import numpy as np
import scipy

from jaxtree.ops.backend import AnyArray, get_namespace

_INFINITE_DF = 1e12
SCORE_TOLERANCE = 1e-10  # variables whose scores are this close, relatively, are tied


def compute_chi2_log_p(statistic: np.ndarray, df: np.ndarray) -> np.ndarray:
    """log P(chi-square(df) > statistic), for arrays of one shape."""
    has_one_df = df == 1
    log_p = np.log(2) + scipy.special.log_ndtr(-np.sqrt(statistic))  # many times faster than the general case
    if not has_one_df.all():
        a = df[~has_one_df] / 2
        x = statistic[~has_one_df] / 2
        tail = scipy.special.gammaincc(a, x)
        general = np.log(np.maximum(tail, 1e-300))
        if (underflows := tail < 1e-290).any():
            general[underflows] = _compute_far_gamma_tail(a[underflows], x[underflows])
        log_p[~has_one_df] = general
    return np.minimum(log_p, 0)


def _compute_far_gamma_tail(a: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Legendre's continued fraction, which converges in a few terms where the tail underflows."""
    remainder = np.zeros_like(x)
    for k in range(12, 0, -1):
        remainder = k * (a - k) / (x - a + 2 * k + 1 + remainder)
    return a * np.log(x) - x - scipy.special.gammaln(a) - np.log(x - a + 1 + remainder)


def compute_f_log_p(statistic: np.ndarray, df1: np.ndarray, df2: np.ndarray) -> np.ndarray:
    """log P(df1 F(df1, df2) > statistic), for arrays of one shape. `df2` may be infinite."""
    log_p = compute_chi2_log_p(statistic, df1)
    is_finite = df2 < _INFINITE_DF
    statistic = statistic[is_finite]
    df1 = df1[is_finite]
    df2 = df2[is_finite]
    tail = scipy.special.fdtrc(df1, df2, statistic / df1)
    general = np.log(np.maximum(tail, 1e-300))
    if (underflows := tail < 1e-290).any():
        general[underflows] = _compute_far_beta_tail(
            df2[underflows] / 2, df1[underflows] / 2, statistic[underflows] / df2[underflows]
        )
    log_p[is_finite] = general
    return log_p


def _compute_far_beta_tail(a: np.ndarray, b: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """log I(1 / (1 + odds); a, b), taking its series as geometric, which it nearly is that far out."""
    first = b * np.log(odds) - (a + b) * np.log1p(odds) - np.log(a) - scipy.special.betaln(a, b)
    return first - np.log((odds + (1 - b) / (a + 1)) / (1 + odds))


def compute_log_complement(log_p: np.ndarray) -> np.ndarray:
    """log(1 - p)."""
    return scipy.special.log1p(-np.exp(log_p))


def find_first_best(score: AnyArray, variables: AnyArray | None = None) -> AnyArray:
    """Each node's variable with the largest score, the first in the formula if tied; 0 if it has no test.

    `score` (nodes, tests) is -1 where there is no test. `variables` holds each test's index in the formula,
    if that is not its column. Takes NumPy or JAX arrays.
    """
    xp = get_namespace(score)
    is_tied = score >= xp.maximum(score.max(1, keepdims=True), 0) * (1 - SCORE_TOLERANCE)
    if variables is None:
        return is_tied.argmax(1)
    none = np.iinfo(np.int32).max
    best = xp.where(is_tied, variables, none).min(1)
    return xp.where(best == none, 0, best)
