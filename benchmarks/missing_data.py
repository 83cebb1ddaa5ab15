"""Time the default `impute` against mice's default and its CART, and a GLMM tree on imputations.

    python benchmarks/missing_data.py [--no-peers] [NAME ...]

Unless --no-peers is given, it needs `Rscript` on the PATH with mice and jsonlite. On the large frame mice
runs one iteration of one imputation, and its time is scaled up. The row `scaling` gives the growth of the
time and of the peak memory.
"""

import argparse
import time
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
from run import duration
from shapes import Shape, beside, in_r

import jaxtree as jt

SHAPES = {
    "small": Shape(600, 3, m=20, missing=0.2, incomplete=3, factors=(2, 3)),
    "large": Shape(20_000, 19, m=2, incomplete=19, factors=(2, 2, 2, 2, -5, -5, 4, 4), sweeps=1),
}
SCALING_SIZES = [(4000, 7), (40_000, 7), (4000, 79)]


def measure_calls(function):
    """The seconds of the first call, and the minimum of the later ones."""
    seconds = []
    while len(seconds) < 2 or sum(seconds[1:]) < 1:
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return seconds[0], min(seconds[1:])


def complete_frames(frame, m, method=None):
    return list(jt.impute(frame, m, method=method))


def time_mice(shape, method):
    m = shape.m if shape.sweeps == 5 else 1
    (seconds,) = in_r("missing_data.R", shape.frames(), m=m, sweeps=shape.sweeps, method=method)
    return seconds * shape.m / m


def print_imputation_row(name, uses_peers):
    shape = SHAPES[name]
    frame = shape.frames()[0]
    first, warm = measure_calls(partial(complete_frames, frame, shape.m))
    peers = [time_mice(shape, method) if uses_peers else np.nan for method in ("default", "cart")]
    cells = [
        name,
        str(shape),
        duration(first),
        duration(warm),
        *(c for peer in peers for c in beside(warm, peer)),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def print_tree_row():
    rng = np.random.default_rng(1)
    site = np.arange(40).repeat(50)
    moderators = pd.DataFrame(rng.normal(size=(len(site), 6))).add_prefix("z")
    arm = rng.integers(2, size=len(site))
    y = arm * (moderators["z0"] > 0) + 0.5 * rng.normal(size=40)[site] + rng.normal(size=len(site))
    moderators = moderators.mask(rng.random(moderators.shape) < [0.25, 0.25, 0, 0, 0, 0])
    imputations = jt.impute(moderators.assign(y=y, arm=arm, site=site), 20, cluster="site")
    first, warm = measure_calls(partial(jt.lmertree, "y ~ arm | site | .", imputations))
    print(f"| lmertree | 2,000 x 9, M = 20 | {duration(first)} | {duration(warm)} | | | | |")


def measure_time_and_memory(shape):
    """The warm CPU seconds, and the peak bytes of NumPy's arrays, which include the chains' state."""
    frame = shape.frames()[0]
    complete_frames(frame, shape.m)
    start = time.process_time()
    complete_frames(frame, shape.m)
    seconds = time.process_time() - start
    tracemalloc.start()
    complete_frames(frame, shape.m)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([seconds, peak_bytes])


def print_scaling():
    print(
        "\n| Signal | Data | CPU time | Memory | Time, relative | Memory, relative |\n|---|---|" + "--:|" * 4
    )
    for signal in ("additive", "subgroups"):
        shapes = [Shape(*size, m=8, slopes=signal == "additive") for size in SCALING_SIZES]
        costs = [measure_time_and_memory(shape) for shape in shapes]
        for shape, cost in zip(shapes, costs, strict=True):
            cells = [signal, str(shape), duration(cost[0]), f"{cost[1] / 2**20:.0f} MiB"]
            cells += [f"{ratio:.1f}x" for ratio in cost / costs[0]]
            print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"rows to run: {', '.join(SHAPES)}, lmertree, scaling")
    parser.add_argument("--no-peers", action="store_true", help="run jaxtree alone")
    arguments = parser.parse_args()
    print("| Row | Data | First call | Warm | mice | Ratio | mice's CART | Ratio |\n|---|---|" + "--:|" * 6)
    for name in arguments.names or [*SHAPES, "lmertree", "scaling"]:
        if name == "lmertree":
            print_tree_row()
        elif name == "scaling":
            print_scaling()
        else:
            print_imputation_row(name, not arguments.no_peers)


if __name__ == "__main__":
    with jt.settings(progress=False):
        main()
