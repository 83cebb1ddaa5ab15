"""Error rates and power of model-based trees and GLMM trees, as Markdown tables.

python benchmarks/model_calibration.py [DATASETS [TABLE ...]]

The tables are null, power, few-clusters, design-a, sorted and levels; by default all. To compare with another
version of jaxtree, put that on PYTHONPATH.
"""

import itertools
import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from clustered_designs import LEVELS, generate_design_a, generate_null_batch, generate_sorted_noise
from split_designs import NULL_DESIGNS, POWER_DESIGNS, Design

import jaxtree as jt

DATASET_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 2000


def format_split_rate(fits):
    table = fits.table()
    assert (table["status"] == "ok").all(), table["status"].value_counts()
    return f"{(table['n_leaves'] > 1).mean():.1%}"


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_designs(title, designs):
    print_header("Fitter", "Design", title)
    for name, design in designs.items():
        print_row(f"`{design.fitter}`", name, f"{design.measure_split_rate(DATASET_COUNT):.1%}")


def print_few_clusters():
    print_header(
        "Clusters", "AR(0.7) errors and variables", "The effect of z differs around 0", "Step of 0.35"
    )
    for cluster_count in (5, 8):
        sizes = (600 // cluster_count,) * cluster_count
        designs = (
            Design("lmertree", sizes, **fields)
            for fields in ({"autocorrelation": 0.7}, {"effect_sd": 0.5}, {"step": 0.35})
        )
        rates = (f"{design.measure_split_rate(DATASET_COUNT):.1%}" for design in designs)
        print_row(f"{cluster_count} of {sizes[0]}", *rates)


def print_design_a():
    print_header("Design A", "Splits with no effect", "z1 is the root split, with its effect")
    for options in ({}, {"like_r": True}, {"like_r": True, "ranefstart": True}):
        batches = (generate_design_a(DATASET_COUNT, effect) for effect in (0, 1.2))
        null, real = (jt.lmertree("y ~ 1 | g | .", batch, **options) for batch in batches)
        power = (real.table()["root_variable"] == "z1").mean()
        label = ", ".join(f"`{name}=True`" for name in options) or "default"
        print_row(label, format_split_rate(null), f"{power:.1%}")


def print_sorted_noise():
    print_header("Values of the noise variable", "`lmtree` splits", "with `like_r=True`")
    for value_count in (2, 5, 20):
        batch = generate_sorted_noise(DATASET_COUNT, value_count, seed=value_count)
        fits = (jt.lmtree("y ~ z", batch, like_r=like_r, maxdepth=1) for like_r in (False, True))
        print_row(value_count, *map(format_split_rate, fits))


def print_levels():
    levels = [*LEVELS, "some of each"]
    print_header("Outcome", "Random", "Clusters", *levels)
    designs = itertools.product((False, True), (False, True), ((15, 30), (100, 8)))
    for seed, (binomial, slopes, (clusters, size)) in enumerate(designs):
        fit = partial(
            jt.glmertree if binomial else jt.lmertree, f"y ~ x | (1{' + x' * slopes} | g) | .", maxdepth=1
        )
        batches = (
            generate_null_batch(DATASET_COUNT, clusters, size, level, slopes, binomial, seed=seed)
            for level in levels
        )
        labels = ["binomial" if binomial else "Gaussian", "slopes" if slopes else "intercepts"]
        print_row(*labels, f"{clusters} of {size}", *(format_split_rate(fit(batch)) for batch in batches))


TABLES = {
    "null": partial(print_designs, "Splits with no subgroups", NULL_DESIGNS),
    "power": partial(print_designs, "Finds the step", POWER_DESIGNS),
    "few-clusters": print_few_clusters,
    "design-a": print_design_a,
    "sorted": print_sorted_noise,
    "levels": print_levels,
}

if __name__ == "__main__":
    with jt.settings(progress=False):
        for name in sys.argv[2:] or TABLES:
            TABLES[name]()
