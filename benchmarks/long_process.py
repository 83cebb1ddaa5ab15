"""The memory and memory maps of a process that fits many models of varied shapes. It needs Linux.

python benchmarks/long_process.py [FITS]
"""

import sys

import numpy as np
import pandas as pd
import psutil

import jaxtree as jt


def fit_random_model(rng):
    row_count = int(rng.integers(100, 3000))
    frame = pd.DataFrame(rng.normal(size=(row_count, rng.integers(2, 26)))).add_prefix("x")
    frame["y"] = (frame["x0"] > 0) + rng.normal(size=row_count)
    site = rng.integers(20, size=row_count)
    match rng.integers(5):
        case 0:
            jt.lmer(f"y ~ {' + '.join(frame.columns[:-1])} + (1 | site)", frame.assign(site=site))
        case 1:
            jt.lmtree("y ~ x1 | .", frame)
        case 2:
            jt.ctree("y ~ .", frame.assign(y=frame["y"] > 0, site=pd.Categorical(site)))
        case _:
            jt.ctree("y ~ .", frame.assign(x1=frame["x1"].mask(site < rng.integers(2))))


def main():
    fit_count = int(sys.argv[1]) if len(sys.argv) > 1 else 500
    rng = np.random.default_rng(0)
    process = psutil.Process()
    print("| Fits | Resident memory | Memory maps |\n|--:|--:|--:|")
    for count in range(1, fit_count + 1):
        fit_random_model(rng)
        if count == 1 or count % 100 == 0:
            map_count = len(process.memory_maps(grouped=False))
            print(f"| {count} | {process.memory_info().rss / 1e9:.2f} GB | {map_count:,} |", flush=True)


if __name__ == "__main__":
    main()
