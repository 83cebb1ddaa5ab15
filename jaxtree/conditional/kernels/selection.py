"""From each node's tests to the variables to try. Reported p-values are computed afterwards."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtree.conditional.kernels.arrays import ConditionalArrays, ConditionalStatistics
from jaxtree.ops.indexing import gather
from jaxtree.stats.p_values import find_first_best

ATTEMPTS = 2  # if the best variable has no admissible cut, the second best is tried


class VariableScores(NamedTuple):
    """Arrays (nodes or 1, tests)."""

    score: Array  # larger for a more significant variable; -1 where there is no test
    is_significant: Array
    variables: Array  # of each test, in the formula


def score_log_p_values(log_p: Array, alpha: Array, is_adjusted: bool, variables: Array) -> VariableScores:
    """`log_p` is NaN where there is no test. The adjustment is 1 - (1 - p)^k, for the k tests of a node."""
    # The margin keeps a permutation p-value that equals alpha from passing by rounding.
    log_confidence = jnp.log1p(-alpha) * (1 - 1e-12)
    test_count = (log_p <= 0).sum(1, keepdims=True, dtype=float) if is_adjusted else 1
    return VariableScores(
        jnp.fmax(-log_p, -1), log_p < jnp.log(-jnp.expm1(log_confidence / test_count)), variables
    )


def score_statistics(statistic: Array, mincriterion: Array, variables: Array) -> VariableScores:
    return VariableScores(jnp.fmax(statistic, -1), statistic > mincriterion, variables)


def select_variables(
    data: ConditionalArrays,
    statistics: ConditionalStatistics,
    evidence: VariableScores,
    is_usable: Array | bool = True,
) -> ConditionalStatistics:
    """Fill in the best variable and the candidates: significant ones that are `is_usable`, best first."""
    score, is_significant, variables = evidence
    ranked = []
    candidates = []
    is_open = True
    for _ in range(ATTEMPTS):
        ranked.append(find_first_best(score, variables))
        is_best = variables == ranked[-1][:, None]
        is_open &= (is_best & is_significant & is_usable & (score >= 0)).any(1)
        candidates.append(jnp.where(is_open, gather(data.column_of_variable, ranked[-1]), -1))
        score = jnp.where(is_best, -1, score)
    tested_count = (evidence.score >= 0).sum(1, dtype=np.int32)
    return statistics._replace(
        best_variable=ranked[0], candidates=jnp.stack(candidates, 1), tested_count=tested_count
    )
