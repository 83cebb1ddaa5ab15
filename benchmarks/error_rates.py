"""Error rates, power and coverage of the default methods, as rows of a Markdown table.

    python benchmarks/error_rates.py [--seed SEED] [NAME ...]

A name can be a pattern, such as 'split-*'. docs/error_rates.md reports the results for seed 0.
"""

import argparse
import fnmatch
import warnings
from functools import partial

import numpy as np
from scipy.special import expit

import jaxtree as jt

VARIABLES = "z1 + z2 + z3 + z4"


def make_batch(levels=None, **columns):
    shape = next(np.shape(values) for values in columns.values() if np.ndim(values) == 2)
    return jt.Batch(
        {name: np.broadcast_to(v, shape).copy() for name, v in columns.items()}, levels=levels or {}
    )


def draw_variables(rng, dataset_count, unit):
    """Four normal partitioning variables that are constant within each value of `unit`."""
    return {f"z{j}": rng.normal(size=(dataset_count, unit.max() + 1))[:, unit] for j in range(1, 5)}


def draw_effects(rng, dataset_count, cluster, sd):
    return sd * rng.normal(size=(dataset_count, cluster.max() + 1))[:, cluster]


def draw_autoregressive(rng, shape, rho):
    values = rng.normal(size=shape)
    for t in range(1, shape[-1]):
        values[..., t] = rho * values[..., t - 1] + np.sqrt(1 - rho**2) * values[..., t]
    return values.reshape(shape[0], -1)


def mask_values(rng, values, probability):
    return np.where(rng.random(values.shape) < probability, np.nan, values)


def compute_split_rate(fits, variable=None):
    table = fits.table()
    return float((table["root_variable"] == variable if variable else table["n_leaves"] > 1).mean())


def compute_coverage(result, term, truth):
    interval = result.confint().xs(term, level="term")
    return float(((interval["lower"] <= truth) & (truth <= interval["upper"])).mean())


def measure_row_variables(rng, fitter, sizes, step=0.0, log_sd_slope=0.0, cluster_sd=0.5, count=600):
    """y = x / 2 + step (z1 > 0) + cluster effect + error with SD exp(log_sd_slope z1)."""
    g = np.arange(len(sizes)).repeat(sizes)
    z = draw_variables(rng, count, np.arange(len(g)))
    x = rng.normal(size=(count, len(g)))
    y = x / 2 + step * (z["z1"] > 0) + draw_effects(rng, count, g, cluster_sd)
    y += rng.normal(size=x.shape) * np.exp(log_sd_slope * z["z1"])
    batch = make_batch(y=y, x=x, g=g, **z)
    if fitter == "lmertree":
        fits = jt.lmertree(f"y ~ x | g | {VARIABLES}", batch, maxdepth=1)
    else:
        fits = jt.lmtree(f"y ~ x | {VARIABLES}", batch, maxdepth=1, cluster="g" if cluster_sd else None)
    return compute_split_rate(fits, "z1" if step else None)


def measure_cluster_variables(rng, sizes, step=0.0, slope_sd=0.0, count=600):
    """Partitioning variables are constant within clusters; the formula omits any random slope."""
    g = np.arange(len(sizes)).repeat(sizes)
    z = draw_variables(rng, count, g)
    x = rng.normal(size=(count, len(g)))
    y = (0.5 + draw_effects(rng, count, g, slope_sd)) * x + step * (z["z1"] > 0)
    y += draw_effects(rng, count, g, 0.5) + rng.normal(size=x.shape)
    fits = jt.lmertree(f"y ~ x | g | {VARIABLES}", make_batch(y=y, x=x, g=g, **z), maxdepth=1)
    return compute_split_rate(fits, "z1" if step else None)


def measure_autocorrelation(rng, cluster_count=40, wave_count=30, rho=0.7, count=600):
    shape = (count, cluster_count, wave_count)
    g = np.arange(cluster_count).repeat(wave_count)
    z = {f"z{j}": draw_autoregressive(rng, shape, rho) for j in range(1, 5)}
    y = draw_effects(rng, count, g, 1) + draw_autoregressive(rng, shape, rho)
    return compute_split_rate(jt.lmertree(f"y ~ 1 | g | {VARIABLES}", make_batch(y=y, g=g, **z), maxdepth=1))


def measure_sparse_tables(
    rng, fitter, row_count=300, event_rate=0.03, flag_count=30, flag_rate=0.04, count=600
):
    shape = (count, row_count)
    flags = {f"z{j}": (rng.random(shape) < flag_rate) * 1.0 for j in range(flag_count)}
    batch = make_batch(y=(rng.random(shape) < event_rate) * 1.0, **flags)
    fits = (
        jt.ctree("y ~ .", batch) if fitter == "ctree" else jt.glmtree("y ~ 1 | .", batch, family="binomial")
    )
    return compute_split_rate(fits)


def measure_prognostic_step(rng, row_count=300, treated_fraction=0.5, count=600):
    """z1 shifts the outcome in both arms equally, and only the treatment effect is tested."""
    z = draw_variables(rng, count, np.arange(row_count))
    arm = (rng.random((count, row_count)) < treated_fraction) * 1.0
    y = (z["z1"] > 0) + 0.3 * arm + rng.normal(size=arm.shape)
    return compute_split_rate(jt.lmtree(f"y ~ arm | {VARIABLES}", make_batch(y=y, arm=arm, **z), parm="arm"))


def measure_missing_moderator(rng, missing_rate=0.3, row_count=1200, cut=0.25, count=200):
    """How often the treatment effect in the left leaf, which is truly 0, exceeds 1.96 standard errors."""
    g = np.arange(row_count) // 30
    shape = (count, row_count)
    severity = rng.normal(size=shape)
    arm = rng.integers(2, size=shape) * 1.0
    y = 2 * arm * (severity > cut) + draw_effects(rng, count, g, 0.5) + rng.normal(size=shape)
    batch = make_batch(y=y, arm=arm, g=g, severity=mask_values(rng, severity, missing_rate))
    leaf = jt.lmertree("y ~ arm | g | severity", batch, maxdepth=1).coef_table().xs((2, "arm"), level=[1, 2])
    return float((leaf["estimate"].abs() > 1.96 * leaf["se"]).mean())


def measure_cluster_trial(rng, fitter, cluster_count=8, count=1500):
    """Rejections of a null treatment of whole clusters, by `confint` (lmer) or by p-value (glmer)."""
    g = np.arange(cluster_count).repeat(30)
    linear_predictor = draw_effects(rng, count, g, 0.6)
    arm = g % 2 * 1.0
    if fitter == "glmer":
        y = (rng.random(linear_predictor.shape) < expit(linear_predictor - 0.5)) * 1.0
        table = jt.glmer("y ~ arm + (1 | g)", make_batch(y=y, arm=arm, g=g)).coef_table()
        return float((table.xs("arm", level="term")["p_value"] < 0.05).mean())
    y = linear_predictor + rng.normal(size=linear_predictor.shape)
    fits = jt.lmer("y ~ arm + (1 | g)", make_batch(y=y, arm=arm, g=g))
    intervals = np.array([fits[i].confint().loc["arm", ["lower", "upper"]] for i in range(count)])
    return float(((intervals[:, 0] > 0) | (intervals[:, 1] < 0)).mean())


def measure_overdispersion(rng, cluster_count=30, size=1.0, count=600):
    g = np.arange(cluster_count).repeat(10)
    mean = np.exp(1 + draw_effects(rng, count, g, 0.5))
    batch = make_batch(
        y=rng.negative_binomial(size, size / (size + mean)) * 1.0, x=rng.normal(size=mean.shape), g=g
    )
    table = jt.glmer("y ~ x + (1 | g)", batch, family="negative_binomial").coef_table()
    return float((table.xs("x", level="term")["p_value"] < 0.05).mean())


def measure_unequal_variance(rng, sd_ratio=3.0, period=10, count=600):
    """How often `confirm` confirms a small subgroup that differs only in variance."""
    x = np.tile(np.arange(400) % period == 0, (count, 1)) * 1.0
    trees = jt.ctree("y ~ x", make_batch(y=5 * x + rng.normal(size=x.shape), x=x))
    result = jt.confirm(trees, make_batch(y=rng.normal(size=x.shape) * np.where(x, sd_ratio, 1), x=x))
    return float(np.mean([result[i].splits["confirmed"].iloc[0] for i in range(count)]))


def pool_regression(formula, batch, **options):
    return jt.pool([jt.lmer(formula, completed) for completed in jt.impute(batch, m=10, **options)])


def measure_imputed_interaction(rng, incomplete, row_count=2000, missing_rate=0.3, count=400):
    shape = (count, row_count)
    columns = {"arm": rng.integers(2, size=shape) * 1.0, "z": rng.normal(size=shape)}
    columns["y"] = columns["arm"] * columns["z"] + rng.normal(size=shape)
    columns[incomplete] = mask_values(rng, columns[incomplete], missing_rate)
    return compute_coverage(pool_regression("y ~ arm * z", make_batch(**columns)), "arm:z", 1)


def measure_imputed_slope(rng, row_count=400, missing_slope=2.0, count=1000):
    x, w, error = rng.normal(size=(3, count, row_count))
    y = mask_values(rng, (x + w) / 2 + error, expit(missing_slope * x - 0.6))
    return compute_coverage(pool_regression("y ~ x + w", make_batch(y=y, x=x, w=w)), "x", 0.5)


def measure_imputed_growth(rng, person_count=200, wave_count=5, dropout_rate=0.12, count=150):
    person, time = np.divmod(np.arange(person_count * wave_count), wave_count)
    arm = person % 2 * 1.0
    y = draw_effects(rng, count, person, 3) + (draw_effects(rng, count, person, 1) - 1 - arm) * time
    y += 2 * rng.normal(size=y.shape)
    dropped = (rng.random((count, person_count, wave_count)) < dropout_rate) & (np.arange(wave_count) > 0)
    y[dropped.cumsum(2).reshape(y.shape) > 0] = np.nan
    batch = make_batch(y=y, time=time * 1.0, arm=arm, person=person)
    pooled = pool_regression("y ~ time * arm + (time | person)", batch, cluster="person")
    return compute_coverage(pooled, "time:arm", -1)


def measure_imputed_null_branch(rng, row_count=2000, missing_rate=0.3, count=200):
    """z matters only where a = 1. How often is the a = 0 child of the root split?"""
    a = np.tile(np.arange(row_count) % 2 * 1.0, (count, 1))
    z, w, error = rng.normal(size=(3, count, row_count))
    batch = make_batch(y=1.2 * a + a * z + error, a=a, z=mask_values(rng, z, missing_rate), w=w)
    fits = jt.ctree("y ~ .", jt.impute(batch, m=10))
    is_split = ~fits.nodes.xs(2, level=1)["is_leaf"].astype(bool)
    return float(is_split[fits.table()["root_variable"] == "a"].mean())


def make_trial(rng, count, effect, site_count, site_size, missing_rate=0.0):
    """The treatment adds `effect` where z1 > 0. Returns the batch, and z1 without missing values."""
    g = np.arange(site_count).repeat(site_size)
    z = draw_variables(rng, count, np.arange(len(g)))
    arm = rng.integers(2, size=(count, len(g))) * 1.0
    y = effect * (arm - 0.5) * (z["z1"] > 0) + draw_effects(rng, count, g, 0.5) + rng.normal(size=arm.shape)
    observed = z | {name: mask_values(rng, z[name], missing_rate) for name in ("z1", "z2")}
    return make_batch(y=y, arm=arm, g=g, **observed), z["z1"]


def measure_imputed_glmm_tree(rng, effect, site_count=40, site_size=20, count=300):
    batch = make_trial(rng, count, effect, site_count, site_size, 0.25)[0]
    fits = jt.lmertree(f"y ~ arm | g | {VARIABLES}", jt.impute(batch, m=10, cluster="g"), maxdepth=1)
    return compute_split_rate(fits, "z1" if effect else None)


def measure_confirmed_glmm_tree(rng, effect, site_count=60, site_size=25, count=200):
    batch = make_trial(rng, count, effect, site_count, site_size, 0.2)[0]
    result = jt.discover_confirm(f"y ~ arm | g | {VARIABLES}", batch, m=10, cluster="g")
    return float((result.table()["n_confirmed"] > 0).mean())


def measure_leaf_coverage(rng, effect=0.5, site_count=20, site_size=20, count=500):
    """Coverage of each leaf's mean treatment effect, among the trees that split."""
    batch, z1 = make_trial(rng, count, effect, site_count, site_size)
    fits = jt.lmertree(f"y ~ arm | g | {VARIABLES}", batch)
    leaf = fits.predict(batch, type="node")
    is_covered = []
    for i in np.flatnonzero(fits.table()["n_leaves"] > 1):
        for node, interval in fits[i].confint().xs("arm", level="term").iterrows():
            is_covered.append(
                interval["lower"] <= effect * (z1[i, leaf[i] == node] > 0).mean() <= interval["upper"]
            )
    return float(np.mean(is_covered))


UNEVEN_SIZES = [200, 100, 50, 30] + [10] * 10 + [3] * 26
CASES = {
    "split-null-plain": partial(measure_row_variables, fitter="lmertree", sizes=[15] * 40),
    "split-null-heteroscedastic-lmtree": partial(
        measure_row_variables, fitter="lmtree", sizes=[300], log_sd_slope=0.5, cluster_sd=0
    ),
    "split-null-heteroscedastic-lmertree": partial(
        measure_row_variables, fitter="lmertree", sizes=[15] * 40, log_sd_slope=0.5
    ),
    "split-null-13-clusters-lmtree": partial(measure_row_variables, fitter="lmtree", sizes=[23] * 13),
    "split-null-13-clusters-lmertree": partial(measure_cluster_variables, sizes=[30] * 13),
    "split-null-omitted-slopes": partial(measure_cluster_variables, sizes=UNEVEN_SIZES, slope_sd=0.5),
    "split-null-autocorrelated": measure_autocorrelation,
    "split-null-sparse-ctree": partial(measure_sparse_tables, fitter="ctree"),
    "split-null-sparse-glmtree": partial(measure_sparse_tables, fitter="glmtree"),
    "split-null-prognostic": measure_prognostic_step,
    "split-power-plain": partial(measure_row_variables, fitter="lmertree", sizes=[15] * 40, step=0.35),
    "split-power-13-clusters-row": partial(
        measure_row_variables, fitter="lmertree", sizes=[50] * 13, step=0.35
    ),
    "split-power-13-clusters-cluster": partial(measure_cluster_variables, sizes=[30] * 13, step=1.5),
    "split-power-clustered-lmtree": partial(
        measure_row_variables, fitter="lmtree", sizes=[20] * 60, step=0.6, cluster_sd=1
    ),
    "leaf-missing-moderator": measure_missing_moderator,
    "leaf-coverage": measure_leaf_coverage,
    "mixed-null-interval": partial(measure_cluster_trial, fitter="lmer"),
    "mixed-null-glmer": partial(measure_cluster_trial, fitter="glmer", cluster_count=10),
    "mixed-null-overdispersed": measure_overdispersion,
    "confirm-null-unequal-variance": measure_unequal_variance,
    "impute-interaction-outcome": partial(measure_imputed_interaction, incomplete="y"),
    "impute-interaction-predictor": partial(measure_imputed_interaction, incomplete="z"),
    "impute-slope": measure_imputed_slope,
    "impute-growth": measure_imputed_growth,
    "impute-null-branch": measure_imputed_null_branch,
    "pooled-null-lmertree": partial(measure_imputed_glmm_tree, effect=0),
    "pooled-power-lmertree": partial(measure_imputed_glmm_tree, effect=1),
    "pooled-null-confirmed": partial(measure_confirmed_glmm_tree, effect=0),
    "pooled-power-confirmed": partial(measure_confirmed_glmm_tree, effect=1),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("patterns", nargs="*", default=["*"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name, measure in CASES.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns):
            print(f"| `{name}` | {measure(np.random.default_rng(arguments.seed)):.1%} |", flush=True)
