"""Coverage of the calibrated leaf intervals, and the time of the bootstrap. See docs/methods/intervals.md.

python benchmarks/intervals.py coverage [--count 200] [GLOB ...]
python benchmarks/intervals.py time
python benchmarks/intervals.py memory
"""

import argparse
import fnmatch
import itertools
import shutil
import time
import tracemalloc
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from cases import ModelTreeCase, make_columns
from run import measure_in_r
from scipy import special

import jaxtree as jt

VARIABLES = "z1 + z2 + z3 + z4"
ROW_COUNT = 600


class Design(NamedTuple):
    fitter: str
    cluster_count: int  # 0 for independent rows
    strength: str
    effect: float

    @property
    def name(self):
        return f"{self.fitter}-{self.cluster_count}-{self.strength}"


DESIGNS = [
    Design(fitter, cluster_count, strength, effect)
    for fitter, cluster_counts, effects in (
        ("ctree", [0], (0.2, 1.0)),
        ("lmtree", [0], (0.4, 1.5)),
        ("lmertree", [15, 60], (0.4, 1.5)),
        ("glmertree", [15, 60], (0.9, 3.0)),
    )
    for cluster_count, (strength, effect) in itertools.product(
        cluster_counts, zip(("weak", "strong"), effects, strict=True)
    )
]


def draw_batch(design, dataset_count, rng):
    """Where z1 > 0, the treatment's effect is larger by `effect`; for ctree, the mean is."""
    shape = (dataset_count, ROW_COUNT)
    columns = {f"z{j}": rng.normal(size=shape) for j in range(1, 5)}
    arm = rng.integers(2, size=shape) * 1.0
    site = np.arange(ROW_COUNT) % max(design.cluster_count, 1)
    eta = design.effect * (columns["z1"] > 0) * (1 if design.fitter == "ctree" else arm - 0.5)
    if design.cluster_count:
        eta += 0.5 * rng.normal(size=(dataset_count, design.cluster_count))[:, site]
    y = (
        1.0 * (rng.random(shape) < special.expit(eta))
        if design.fitter == "glmertree"
        else eta + rng.normal(size=shape)
    )
    return jt.Batch(columns | {"y": y, "arm": arm, "site": np.tile(site, (dataset_count, 1))})


def iterate_split_trees(design, rng):
    """Yield each tree that has a split, with its training rows."""
    model = {"ctree": "", "lmtree": "arm |"}.get(design.fitter, "arm | site |")
    while True:
        batch = draw_batch(design, 100, rng)
        fits = getattr(jt, design.fitter)(f"y ~ {model} {VARIABLES}", batch)
        for dataset in np.flatnonzero(fits.table()["n_leaves"] > 1):
            yield fits[dataset], batch[dataset]


def measure_leaves(design, tree, data):
    """Return each leaf's error, and the half widths of its nominal and calibrated intervals."""
    nodes = tree.predict(data, "node")
    fraction = (data["z1"] > 0).groupby(nodes).mean()
    truth = design.effect * fraction
    if design.fitter == "glmertree":  # the log odds ratio of a mixture of two subgroups, at a typical site
        truth = 2 * special.logit(fraction * special.expit(design.effect / 2) + (1 - fraction) / 2)
    if design.fitter == "ctree":
        table = data["y"].groupby(nodes).agg(estimate="mean", se="sem", df=lambda y: len(y) - 1)
    else:
        table = tree.coef_table().xs("arm", level="term")
    intervals = tree.confint().xs("y" if design.fitter == "ctree" else "arm", level="term")
    nominal = special.stdtrit(table.get("df", np.inf), 0.975) * table["se"]
    calibrated = (intervals["upper"] - intervals["lower"]) / 2
    is_small = pd.Series(nodes).value_counts() < len(data) / 4
    error = abs(table["estimate"] - truth)
    return pd.DataFrame({"error": error, "nominal": nominal, "calibrated": calibrated, "is_small": is_small})


def print_coverage(patterns, count):
    print("| Fitter | Clusters | Moderator | Leaves | Nominal | Calibrated | Width | Small leaves |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    for design in DESIGNS:
        if any(fnmatch.fnmatch(design.name, pattern) for pattern in patterns):
            trees = itertools.islice(iterate_split_trees(design, np.random.default_rng(0)), count)
            leaves = pd.concat([measure_leaves(design, *pair) for pair in trees])
            is_covered = leaves["error"] <= leaves["calibrated"]
            small = is_covered[leaves["is_small"].to_numpy()]
            cells = [
                f"`{design.fitter}`",
                design.cluster_count or "",
                design.strength,
                len(leaves),
                f"{(leaves['error'] <= leaves['nominal']).mean():.1%}",
                f"{is_covered.mean():.1%}",
                f"{(leaves['calibrated'] / leaves['nominal']).mean():.2f}",
                f"{small.sum()} of {len(small)}",
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


def measure_first_call(call, formula, frame):
    """Return the seconds of `call` on a newly fitted tree."""
    tree = jt.lmertree(formula, frame)
    assert tree.n_leaves > 1
    start = time.perf_counter()
    call(tree)
    return time.perf_counter() - start


def print_time_row(name, call, formula, frame, peer=""):
    cold, *warm = (measure_first_call(call, formula, frame) for _ in range(3))
    print(
        f"| {name} | {len(frame):,} x {frame.shape[1]} | {cold:.1f} s | {min(warm):.2f} s | {peer} |",
        flush=True,
    )


def print_times():
    print("| Job | Data | With compiling | Warm | Loop in R |\n|---|---|--:|--:|--:|")
    for strength, effect in (("weak", 0.7), ("strong", 1.5)):
        frame = draw_batch(Design("lmertree", 30, strength, effect), 1, np.random.default_rng(0))[0]
        name = f"first `summary()`, {strength} split"
        print_time_row(name, jt.MixedTree.summary, "y ~ arm | site | .", frame.drop(columns=["z3", "z4"]))
    case = ModelTreeCase("stability", 3000, 15, fitter="lmertree", clusters=100)
    peer = ""
    if shutil.which("Rscript"):  # one subsample, times 500
        peer = f"{500 * measure_in_r(replace(case, rows=1890, clusters=63), 'partykit'):.0f} s"
    frame = jt.Batch(*make_columns(case))[0]
    print_time_row("`assess_stability`, 500 refits", jt.assess_stability, case.formula, frame, peer)


def print_memory():
    frame = draw_batch(Design("lmertree", 15, "strong", 1.5), 1, np.random.default_rng(0))[0]
    tree = jt.lmertree(f"y ~ arm | site | {VARIABLES}", frame)
    jt.assess_stability(tree, 500)
    print("| Resamples | Peak memory of NumPy's arrays |\n|--:|--:|")
    for count in (500, 2000):
        tracemalloc.start()
        jt.assess_stability(tree, count)
        print(f"| {count:,} | {tracemalloc.get_traced_memory()[1] / 2**20:.0f} MiB |")
        tracemalloc.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["coverage", "time", "memory"])
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'lmertree-15-*'")
    parser.add_argument("--count", type=int, default=200, help="trees with a split, for each design")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    if arguments.job == "coverage":
        print_coverage(arguments.patterns, arguments.count)
    elif arguments.job == "memory":
        print_memory()
    else:
        print_times()
