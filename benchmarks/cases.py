"""The benchmark's rows: seeded data, and the options that every contestant gets."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class TreeCase:
    name: str
    rows: int
    columns: int
    datasets: int = 0  # 0 is one frame
    signal: str = "steps"  # three true leaves; "slopes" grows a deep tree
    factors: tuple[int, ...] = ()  # the levels of the first columns
    classes: int = 0
    missing: float = 0
    decimals: int | None = None  # to which the numbers are rounded, making ties
    uneven: bool = False  # the datasets have from 20 rows to all, and from no signal to a strong one
    censored: bool = False
    fitter: str = "ctree"
    interface: str = "frame"  # or "sklearn"
    clusters: int = 0
    task: str = "fit"
    options: dict = field(default_factory=dict)
    peers: tuple[str, ...] = ("party", "partykit")
    target: float | None = None

    @property
    def formula(self):
        return ("Surv(y, event)" if self.censored else "y") + " ~ ." + " - g" * bool(self.clusters)

    @property
    def size(self):
        return f"{self.rows:,} x {self.columns:,}"


@dataclass(frozen=True)
class MixedCase:
    name: str
    rows: int
    clusters: tuple[int, ...]  # of the factors g and h
    datasets: int = 0
    fitter: str = "lmer"
    formula: str = "y ~ x + (1 | g)"
    nested: bool = False
    missing: float = 0  # the share of rows that lack x
    uneven: bool = False  # the datasets have from 100 rows to all
    factor: int = 0  # the levels of the fixed factor f
    task: str = "fit"
    options: dict = field(default_factory=dict)
    peers: tuple[str, ...] = ("glmm", "lme4")
    target: float | None = None

    @property
    def size(self):
        return f"{self.rows:,} in " + " and ".join(f"{count:,}" for count in self.clusters)


@dataclass(frozen=True)
class ModelTreeCase:
    peer_datasets = 40  # R's time for a batch is scaled up from this many

    name: str
    rows: int
    columns: int = 9
    datasets: int = 0
    fitter: str = "lmtree"
    regressors: int = 1
    clusters: int = 0
    signal: str = "steps"  # three true leaves; "smooth" grows a deep tree; "weak" is barely significant
    factors: tuple[int, ...] = ()
    missing: float = 0
    decimals: int | None = None
    uneven: bool = False  # the datasets have from 20 rows to all
    task: str = "fit"
    options: dict = field(default_factory=dict)
    peers: tuple[str, ...] = ("partykit",)
    target: float | None = None

    @property
    def formula(self):
        parts = (
            [f"w{j}" for j in range(self.regressors)],
            ["g"] * bool(self.clusters),
            [f"x{j}" for j in range(self.columns)],
        )
        return "y ~ " + " | ".join(" + ".join(part) for part in parts if part)

    @property
    def size(self):
        return f"{self.rows:,} x {self.columns:,}" + f" in {self.clusters:,}" * bool(self.clusters)


MONTECARLO, PARTYKIT = {"testtype": "montecarlo"}, {"peers": ("partykit",)}
TREES = [
    TreeCase("batch", 500, 10, datasets=2000, target=5),
    TreeCase("small", 500, 10, target=1),
    TreeCase("large", 100_000, 20, target=3),
    TreeCase("huge", 1_000_000, 20, target=3),
    TreeCase("montecarlo", 500, 10, options=MONTECARLO, target=4),
    TreeCase("splittest", 500, 10, options=MONTECARLO | {"splittest": True}, peers=("partykit",), target=4),
    TreeCase("tiny", 50, 5),
    TreeCase("small-deep", 500, 10, signal="slopes"),
    TreeCase("large-deep", 30_000, 20, signal="slopes"),
    TreeCase("batch-deep", 300, 6, datasets=1000, signal="slopes", factors=(4, 2)),
    TreeCase("wide", 1000, 2000),
    TreeCase("factors", 50_000, 12, factors=(3, 12, 2, 5, 8, 4, 20, 6, 3, 2)),
    TreeCase("many-levels", 20_000, 5, factors=(200,), peers=("party",)),
    TreeCase("classes", 50_000, 10, classes=20),
    TreeCase("missing", 100_000, 20, missing=0.3),
    TreeCase("maximum", 2000, 10, classes=3, factors=(4,), options={"teststat": "maximum"}),
    TreeCase("batch-montecarlo", 200, 5, datasets=200, options=MONTECARLO | {"nresample": 999}),
    TreeCase("surrogates", 100_000, 20, missing=0.1, options={"maxsurrogate": 3}),
    TreeCase("batch-surrogates", 500, 10, datasets=500, missing=0.1, options={"maxsurrogate": 3}),
    TreeCase("mia", 100_000, 20, missing=0.1, options={"mia": True}, **PARTYKIT),
    TreeCase("survival", 20_000, 20, censored=True),
    TreeCase("batch-survival", 500, 10, datasets=500, censored=True),
    # partykit runs out of memory here.
    TreeCase("cluster", 100_000, 20, clusters=200, options={"cluster": "g"}, peers=()),
    TreeCase(
        "batch-cluster",
        500,
        10,
        datasets=200,
        factors=(4,),
        clusters=10,
        options={"cluster": "g"},
        **PARTYKIT,
    ),
    TreeCase("multiway", 50_000, 12, factors=(12, 5, 3), options={"multiway": True}, **PARTYKIT),
    TreeCase("ties", 50_000, 10, signal="slopes", decimals=0),
    TreeCase("levels-500", 5000, 4, factors=(500,), peers=("party",)),
    TreeCase("small-factors", 1000, 10, factors=(3, 9, 2, 5, 8, 4, 6, 3), classes=4),
    TreeCase("small-missing", 1000, 10, signal="slopes", missing=0.3),
    TreeCase("batch-uneven", 5000, 8, datasets=300, signal="slopes", uneven=True, peers=("party",)),
    TreeCase("sklearn", 20_000, 10, interface="sklearn"),
    TreeCase("predict-small", 500, 10, task="predict"),
    TreeCase("predict-large", 100_000, 20, task="predict"),
    TreeCase("predict-batch", 500, 10, datasets=500, task="predict"),
]
FOREST = {"fitter": "cforest", "peers": ("ranger",), "target": 1}
FORESTS = [
    TreeCase("forest", 2000, 10, **FOREST),
    TreeCase("forest-large", 20_000, 20, **FOREST),
    TreeCase("forest-tiny", 50, 5, **FOREST),
    TreeCase("forest-wide", 500, 2000, **FOREST),
    TreeCase("forest-classes", 2000, 10, classes=3, **FOREST),
    TreeCase("forest-classes-20", 2000, 10, classes=20, **FOREST),
    TreeCase("forest-factors", 2000, 10, factors=(3, 12, 2, 5, 8, 4, 20, 6), **FOREST),
    TreeCase("forest-levels-500", 2000, 10, factors=(500,), **FOREST),
    TreeCase("forest-ties", 2000, 10, decimals=0, **FOREST),
    TreeCase("forest-missing", 2000, 10, missing=0.3, **FOREST),
    TreeCase("forest-batch", 200, 5, datasets=20, **FOREST),
    TreeCase("forest-sklearn", 2000, 10, interface="sklearn", **FOREST),
    TreeCase("forest-predict", 5000, 10, task="predict", **FOREST),
    TreeCase("forest-importance", 2000, 10, task="importance", **FOREST),
]

TWO_FACTORS, SLOPES = "y ~ x + (1 | g) + (1 | h)", "y ~ x + (1 + x | g)"
BINOMIAL = {"fitter": "glmer", "options": {"family": "binomial"}}
POISSON = {"fitter": "glmer", "options": {"family": "poisson"}}
THREE = "y ~ x + w + (1 + w + x | g)"
MIXED = [
    MixedCase("lmer-batch", 500, (25,), datasets=3000, peers=("glmm",), target=4),
    MixedCase("glmer-batch", 500, (25,), datasets=3000, peers=("glmm",), target=2, **BINOMIAL),
    MixedCase("lmer-small", 500, (25,), peers=("lme4",), target=1),
    MixedCase("glmer-small", 500, (25,), peers=("lme4",), target=1, **BINOMIAL),
    MixedCase("lmer-huge", 1_000_000, (10_000,), peers=("glmm",), target=1),
    MixedCase("lmer-crossed", 70_000, (3000, 1000), formula=TWO_FACTORS, peers=("lme4",), target=1),
    MixedCase("lmer-slopes", 500, (25,), formula=SLOPES),
    MixedCase("lmer-slopes-batch", 300, (30,), datasets=1000, formula=SLOPES, peers=("glmm",)),
    MixedCase("lmer-nested", 200_000, (20_000, 2000), formula=TWO_FACTORS, nested=True),
    MixedCase("lmer-items", 5000, (100, 50), formula="y ~ x + (1 + x | g) + (1 + x | h)"),
    MixedCase("glmer-large", 100_000, (2000,), **BINOMIAL),
    MixedCase("glmer-crossed", 5000, (100, 50), formula=TWO_FACTORS, **BINOMIAL),
    MixedCase("glmer-slopes", 20_000, (500,), formula=SLOPES, **BINOMIAL),
    MixedCase("glmer-slopes-batch", 300, (30,), datasets=200, formula=SLOPES, peers=("glmm",), **BINOMIAL),
    MixedCase("lmer-crossed-batch", 600, (30, 20), datasets=100, formula=TWO_FACTORS, peers=("glmm",)),
    MixedCase("lmer-slopes-huge", 1_000_000, (50_000,), formula=SLOPES, peers=("glmm",)),
    MixedCase("lmer-three-batch", 300, (30,), datasets=300, formula=THREE, peers=("glmm",)),
    MixedCase("lmer-missing", 100_000, (2000,), missing=0.3, peers=("glmm",)),
    MixedCase("lmer-missing-batch", 500, (25,), datasets=1000, missing=0.3, peers=("glmm",)),
    MixedCase("glmer-missing-batch", 500, (25,), datasets=300, missing=0.3, peers=("glmm",), **BINOMIAL),
    MixedCase("lmer-uneven", 5000, (25,), datasets=300, uneven=True, peers=("glmm",)),
    MixedCase("glmer-uneven", 5000, (25,), datasets=100, uneven=True, peers=("glmm",), **BINOMIAL),
    MixedCase("lmer-levels-500", 20_000, (200,), factor=500, formula="y ~ x + f + (1 | g)", peers=("glmm",)),
    MixedCase("poisson-large", 100_000, (2000,), peers=("glmm",), **POISSON),
    MixedCase("poisson-batch", 500, (25,), datasets=1000, peers=("glmm",), **POISSON),
    MixedCase("lmer-tiny", 50, (10,)),
    MixedCase("lmer-predict", 100_000, (2000,), task="predict", peers=("lme4",)),
]
LOGISTIC, GAMMA = (
    {"fitter": "glmtree", "options": o} for o in ({"family": "binomial"}, {"family": "gamma", "link": "log"})
)
LMM, GLMM = {"fitter": "lmertree", "clusters": 25}, LOGISTIC | {"fitter": "glmertree", "clusters": 25}
MOB = {"fitter": "mob", "options": {"loss": "squares"}}
MODEL_TREES = [
    ModelTreeCase("lmtree", 2000, target=50),
    ModelTreeCase("glmtree", 2000, target=25, **LOGISTIC),
    ModelTreeCase("glmtree-large", 20_000, peers=(), **LOGISTIC),
    ModelTreeCase("lmertree", 2000, target=20, **LMM),
    ModelTreeCase("lmertree-batch", 500, datasets=1000, target=20, **LMM),
    ModelTreeCase("lmertree-like-r", 2000, options={"like_r": True}, **LMM),
    ModelTreeCase("glmertree", 2000, **GLMM),
    ModelTreeCase("glmertree-batch", 500, datasets=200, **GLMM),
    ModelTreeCase("lmtree-tiny", 100, 3),
    ModelTreeCase("lmtree-huge", 1_000_000, peers=()),
    ModelTreeCase("lmtree-batch", 500, datasets=1000),
    ModelTreeCase("lmtree-deep", 5000, signal="smooth"),
    ModelTreeCase("lmtree-regressors", 3000, regressors=12),
    ModelTreeCase("glmtree-factors", 2000, factors=(10, 4, 2), **LOGISTIC),
    ModelTreeCase("glmtree-weak", 200_000, signal="weak", peers=(), **LOGISTIC),
    ModelTreeCase("glmtree-gamma", 2000, peers=(), **GAMMA),  # partykit stops with an error
    ModelTreeCase("glmtree-batch", 500, datasets=200, **LOGISTIC),
    ModelTreeCase("lmertree-large", 100_000, peers=(), fitter="lmertree", clusters=10_000),
    ModelTreeCase("lmtree-wide", 300, 2000),
    ModelTreeCase("lmtree-ties", 5000, decimals=0),
    ModelTreeCase("lmtree-missing", 5000, missing=0.3, peers=()),  # partykit drops nearly every row
    ModelTreeCase("lmtree-levels-500", 5000, factors=(500,), peers=()),  # partykit tries every subset
    ModelTreeCase("lmertree-tiny", 100, 3, fitter="lmertree", clusters=5),
    ModelTreeCase("lmtree-predict", 5000, task="predict"),
    ModelTreeCase("mob", 2000, **MOB),
    ModelTreeCase("mob-tiny", 100, 3, **MOB),
    ModelTreeCase("mob-weak", 50_000, signal="weak", peers=(), **MOB),
    ModelTreeCase("lmertree-missing", 2000, missing=0.3, peers=(), **LMM),
    ModelTreeCase("glmertree-missing", 2000, missing=0.3, peers=(), **GLMM),
    ModelTreeCase("lmertree-factors", 2000, factors=(6, 4, 2, 12, 3, 5, 8), **LMM),
    ModelTreeCase("glmertree-factors", 2000, factors=(6, 4, 2, 12, 3, 5, 8), **GLMM),
    ModelTreeCase("lmertree-uneven", 3000, datasets=40, uneven=True, **LMM | {"clusters": 10}),
    ModelTreeCase("glmertree-uneven", 1500, datasets=40, uneven=True, **GLMM | {"clusters": 10}),
    ModelTreeCase("lmertree-predict", 5000, task="predict", **LMM),
]
CASES = TREES + FORESTS + MIXED + MODEL_TREES


def make_columns(case):
    """Arrays of shape (datasets, rows), and the levels of those that hold codes."""
    return {TreeCase: _tree_columns, MixedCase: _mixed_columns, ModelTreeCase: _model_tree_columns}[
        type(case)
    ](case)


def _mixed_columns(case):
    rng = np.random.default_rng(1)
    shape = (case.datasets or 1, case.rows)
    columns, levels = {"x": rng.normal(size=shape)}, {}
    eta = 0.5 * columns["x"]
    for name, count in zip("gh", case.clusters, strict=False):
        codes = columns["g"] % count if name == "h" and case.nested else rng.integers(count, size=shape)
        columns[name], levels[name] = codes, list(range(count))
        intercept, slope = (
            np.take_along_axis(rng.normal(size=(shape[0], count)), codes, 1) for _ in range(2)
        )
        eta += 0.8 * intercept + 0.4 * slope * columns["x"] * ("x |" in case.formula)
    if " w " in case.formula:
        columns["w"], slope = rng.normal(size=shape), rng.normal(size=(shape[0], case.clusters[0]))
        eta += 0.4 * np.take_along_axis(slope, columns["g"], 1) * columns["w"]
    if case.factor:
        columns["f"], levels["f"] = rng.integers(case.factor, size=shape), list(range(case.factor))
        eta += 0.3 * rng.normal(size=case.factor)[columns["f"]]
    match case.options.get("family"):
        case "binomial":
            y = (eta > rng.logistic(size=shape)) * 1.0
        case "poisson":
            y = rng.poisson(np.exp(eta)) * 1.0
        case _:
            y = eta + rng.normal(size=shape)
    if case.missing:
        columns["x"][rng.random(shape) < case.missing] = np.nan
    return columns | {"y": y}, levels


def _model_tree_columns(case):
    rng = np.random.default_rng(1)
    shape = (case.datasets or 1, case.rows)
    columns, levels, effects = _predictors(case, rng, shape)
    columns = _spoilt(case, rng, columns, levels)
    columns |= {f"w{j}": rng.normal(size=shape) for j in range(case.regressors)}
    steps = (effects[0] > 0) * np.where(effects[1] > 0, 1, -1)
    eta = {"steps": steps, "smooth": effects[0] + effects[1], "weak": 0.05 * (effects[0] > 0)}[case.signal]
    eta = eta * columns["w0"] + (case.signal == "steps") * (effects[0] > 0)
    if case.clusters:
        columns["g"], levels["g"] = rng.integers(case.clusters, size=shape), list(range(case.clusters))
        eta += 0.8 * np.take_along_axis(rng.normal(size=(shape[0], case.clusters)), columns["g"], 1)
    match case.options.get("family"):
        case "binomial":
            y = (eta > rng.logistic(size=shape)) * 1.0
        case "gamma":
            y = rng.gamma(2, np.exp(eta / 2))
        case _:
            y = eta + rng.normal(size=shape)
    return columns | {"y": y}, levels


def _predictors(case, rng, shape):
    columns, levels, effects = {}, {}, []
    for j in range(case.columns):
        name = f"x{j}"
        if j < len(case.factors):
            k = case.factors[j]
            columns[name], levels[name] = rng.integers(k, size=shape), [f"level{i:03}" for i in range(k)]
            effects.append(rng.permutation(np.linspace(-1.5, 1.5, k))[columns[name]])
        else:
            columns[name] = rng.normal(size=shape)
            effects.append(columns[name])
    return columns, levels, effects


def _spoilt(case, rng, columns, levels):
    if case.decimals is not None:
        columns = {name: x if name in levels else x.round(case.decimals) for name, x in columns.items()}
    if case.missing:
        columns = {
            name: np.where(rng.random(x.shape) < case.missing, np.nan, x) for name, x in columns.items()
        }
    return columns


def options_of(case):
    """As jaxtree takes them. peers.R has its own fit function for the loss."""
    squares = {"loss": lambda theta, x, y: (y - x @ theta) ** 2 / 2}
    return case.options | squares if case.fitter == "mob" else case.options


def lengths_of(case):
    """How many of its rows each dataset uses."""
    count = case.datasets or 1
    least = 100 if isinstance(case, MixedCase) else 20
    uneven = np.random.default_rng(2).permutation(np.geomspace(least, case.rows, count)).astype(int)
    return uneven.tolist() if getattr(case, "uneven", False) else [case.rows] * count


def _tree_columns(case):
    rng = np.random.default_rng(1)
    shape = (case.datasets or 1, case.rows)
    columns, levels, effects = _predictors(case, rng, shape)
    if case.signal == "steps":
        y = (effects[0] > 0) * (1 + (effects[1] > 0)) + rng.normal(size=shape)
    else:
        y = sum(effects[:3]) + 0.3 * rng.normal(size=shape)
    if case.uneven:
        y = y * rng.uniform(size=(shape[0], 1)) ** 4 + 0.3 * rng.normal(size=shape)
    columns = _spoilt(case, rng, columns, levels)
    if case.clusters:
        columns["g"], levels["g"] = rng.integers(case.clusters, size=shape), list(range(case.clusters))
        y += np.take_along_axis(rng.normal(size=(shape[0], case.clusters)), columns["g"], 1)
    if case.censored:
        time, follow_up = rng.exponential(np.exp(-y)), rng.exponential(2, shape)
        y, columns["event"] = np.minimum(time, follow_up), (time <= follow_up) * 1.0
    if case.classes:
        y = np.quantile(y, np.arange(1, case.classes) / case.classes).searchsorted(y)
        levels["y"] = [f"class{i:02}" for i in range(case.classes)]
    return columns | {"y": y}, levels


def as_frame(columns, levels, dataset=0):
    return pd.DataFrame(
        {
            name: pd.Categorical.from_codes(np.nan_to_num(values[dataset], nan=-1).astype(int), levels[name])
            if name in levels
            else values[dataset]
            for name, values in columns.items()
        }
    )
