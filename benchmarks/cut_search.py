"""Compare the cut search of `mob` and `glmtree` with fitting both children of every cut.

    python benchmarks/cut_search.py [DATASETS [FIRST_SEED [MODEL ...]]]

Each model gets that many datasets of 400 to 2,500 rows (six times that with ties), with effects from none to
strong.
"""

import sys
import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxtree as jt


def residual(theta, x, y):
    return y - x @ theta[: len(x)]


def student(df):
    def loss(theta, x, y):
        return theta[-1] + (df + 1) / 2 * jnp.log1p((residual(theta, x, y) / jnp.exp(theta[-1])) ** 2 / df)

    return loss


def normal(theta, x, y):
    return theta[-1] + (residual(theta, x, y) / jnp.exp(theta[-1])) ** 2 / 2


def quantile(theta, x, y):
    return jnp.logaddexp(0, 10 * residual(theta, x, y)) / 10 - 0.2 * residual(theta, x, y)


def weibull(theta, x, y):
    z = residual(theta, x, jnp.log(y)) / jnp.exp(theta[-1])
    return theta[-1] - z + jnp.exp(z)


def zero_inflated(theta, x, y):
    eta = x @ theta[:-1]
    zero = jnp.logaddexp(theta[-1], -jnp.exp(eta))
    return jnp.logaddexp(0, theta[-1]) - jnp.where(y == 0, zero, y * eta - jnp.exp(eta))


FURTHER = {"start": {"further": 0}}
# The response, and the options of `mob`, or of `glmtree`.
MODELS = {
    "normal": ("y", {"loss": normal, **FURTHER}),
    "huber": ("y", {"loss": lambda *row: jnp.sqrt(1 + residual(*row) ** 2)}),
    "quantile": ("y", {"loss": quantile}),
    "logistic": ("b", {"loss": lambda theta, x, y: jnp.logaddexp(0, x @ theta) - y * (x @ theta)}),
    "weibull": ("t", {"loss": weibull, **FURTHER}),
    "student": ("y", {"loss": student(4), **FURTHER}),
    "cauchy": ("y", {"loss": student(1), **FURTHER}),
    "welsch": ("y", {"loss": lambda *row: -jnp.exp(-(residual(*row) ** 2) / 4)}),
    "zero-inflated": ("k", {"loss": zero_inflated, **FURTHER}),
    **{
        f"{family}-{link}": (response, {"family": family, "link": link})
        for response, family, links in [
            ("b", "binomial", ["logit", "probit", "cloglog", "cauchit", "log"]),
            ("k", "poisson", ["log", "sqrt", "identity"]),
            ("t", "gamma", ["log", "inverse", "identity"]),
            ("t", "gaussian", ["log", "inverse"]),
        ]
        for link in links
    },
}


def simulate(seed):
    rng = np.random.default_rng(seed)
    rows = int(400 * 6.25 ** rng.random() ** 2)
    tied = rng.random() < 0.2
    rows *= 6 if tied else 1
    z, x = rng.random(rows).round(2 if tied else 12), rng.normal(size=rows)
    x = [x, x > 0, x > 1.6, np.exp(x) / 3][rng.integers(4)] * 1.0
    at = rng.uniform(0.03, 0.97)
    change = [z > at, z, abs(z - at) < 0.1, np.sin(12 * z)][rng.integers(4)]
    change = change * rng.choice([0, 0.1, 0.3, 1, 3]) * rng.choice([-1, 1])
    level, slope, spread = rng.random(3) < [0.7, 0.5, 0.3]
    eta = rng.choice([0, -1, -3]) + level * change + (0.3 + slope * change / 2) * x.clip(-3, 3)
    noise = [rng.normal(size=rows), rng.standard_t(2, rows), rng.exponential(size=rows)][rng.integers(3)]
    mean = np.exp(eta.clip(-6, 4))
    columns = {
        "y": eta + noise * np.exp(spread * change / 2),
        "b": eta > rng.logistic(size=rows),
        "k": rng.poisson(3 * mean) * (rng.random(rows) < rng.choice([0.7, 1])),
        "t": mean * rng.gamma(rng.choice([1, 5]), size=rows),
        "w": rng.integers(1, rng.choice([2, 5]), rows),
    }
    return pd.DataFrame(columns | {"x": x, "z": z})


def shortfalls(name, seeds):
    """How far the statistic of each chosen cut is below the largest."""
    response, options = MODELS[name]
    fitter = jt.mob if "loss" in options else jt.glmtree
    for seed in seeds:
        tree = fitter(f"{response} ~ x | z", simulate(seed), alpha=1, maxdepth=1, weights="w", **options)
        if tree.n_leaves > 1:
            statistics = tree.split_statistics().set_index("cut")["statistic"]
            yield seed, statistics.max() - statistics[tree.nodes["cut"][1]]


def main(datasets=40, first=0, *names):
    warnings.simplefilter("ignore")
    print("| Model | Searches | Misses |\n|---|--:|---|")
    for name in names or MODELS:
        start = int(first) + 10_000 * list(MODELS).index(name)
        with jt.settings(progress=False):
            found = dict(shortfalls(name, range(start, start + int(datasets))))
        misses = ", ".join(f"seed {seed} by {gap:.2g}" for seed, gap in found.items() if not gap < 1e-5)
        print(f"| {name} | {len(found)} | {misses or 'none'} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
