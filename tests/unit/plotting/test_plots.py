"""The plots show the right numbers, and nothing in them overlaps or is cut off."""

import io
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import cbook, pyplot
from plot_support import check_layout, find_artists, get_points, get_segments, get_words
from scipy import stats

import jaxtree as jt
from jaxtree.data.number_format import choose_format
from jaxtree.data.results import RowsNotSaved
from jaxtree.formula.expressions import parse_expression
from jaxtree.formula.model_matrix import Regressor
from jaxtree.plotting import text
from jaxtree.plotting.cards import DiagramNode
from jaxtree.plotting.conditions import draw_by_condition
from jaxtree.plotting.diagram import draw_tree
from jaxtree.plotting.distributions import create_class_bars, thin_sorted
from jaxtree.plotting.names import describe_regressor
from jaxtree.plotting.options import apply_options
from jaxtree.plotting.overview import draw_estimates_overview, draw_overview
from jaxtree.plotting.results import conditional as conditional_plots
from jaxtree.plotting.results import node_models
from jaxtree.plotting.results.tree import format_branches
from jaxtree.tree.splits import LEFT, RIGHT

N = 600
COST = r"cost in $ per $\frac{a} <b>visit</b>, summed over the whole of the follow-up"
LONG = "a_very_long_variable_name_without_any_space_in_it_whatsoever"
REGIONS = np.array([f"_zone ${i}^$ <{i}>" for i in range(15)])
X, Z, NOISE = np.random.default_rng(0).normal(size=(3, N)).round(2)
DATA = pd.DataFrame({"x": X, "z": Z, "y": (2 * (X > 0) + 1.5 * (Z > 0.3) * (X > 0) + NOISE).round(3)})


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def split_by_leaf(tree, data):
    return [rows for _, rows in data.groupby(tree.predict(data, type="node"))]


@pytest.fixture(scope="module")
def tree():
    return jt.ctree("y ~ x + z", DATA)


@pytest.fixture(scope="module")
def staircase():
    """200 steps, one for each leaf."""
    x = np.arange(1000) // 5 * 1.0
    return jt.ctree("y ~ x + z", pd.DataFrame({"x": x, "z": 0.0, "y": x}), minsplit=2, minbucket=1)


@pytest.fixture(scope="module")
def visits():
    frame = pd.DataFrame({"id": np.arange(400) // 5, "time": np.arange(400) % 5 * 1.0})
    z, start = np.random.default_rng(1).normal(size=(2, 80)).round(2)[:, frame["id"]]
    return frame.assign(
        z=z, y=start + frame["time"] * (1 + (z > 0)) + np.random.default_rng(2).normal(0, 0.5, 400)
    )


@pytest.fixture(scope="module")
def mixed_tree(visits):
    return jt.lmertree("y ~ time | id | z", visits, maxdepth=1)


@pytest.fixture(scope="module")
def discovery():
    data = DATA.assign(x=DATA["x"].mask(np.arange(N) % 10 == 0))
    return jt.discover_confirm("y ~ x + z", data, m=3, seed=3, alpha=0.5)


def test_boxes_are_tukeys_and_share_their_axis(tree):
    figure = check_layout(tree.plot())
    assert len(figure.axes) == tree.n_leaves > 2 and len({axes.get_ylim() for axes in figure.axes}) == 1
    for axes, rows in zip(figure.axes, split_by_leaf(tree, DATA), strict=True):
        expected = cbook.boxplot_stats(rows["y"])[0]
        assert get_points(axes, "median")[1] == pytest.approx(expected["med"])
        assert np.unique(find_artists(axes, "box")[0].get_xy()[:, 1]) == pytest.approx(
            [expected["q1"], expected["q3"]]
        )
        whiskers = get_points(axes, "whiskers")[1]
        assert (np.nanmin(whiskers), np.nanmax(whiskers)) == (expected["whislo"], expected["whishi"])
        assert set(get_points(axes, "outliers")[1]) == set(expected["fliers"])


def test_nodes_show_their_id_size_variable_p_value_and_rules(tree):
    figure = tree.plot()
    shown = get_words(figure)
    root = tree.nodes.loc[1]
    for node, row in tree.nodes.iterrows():
        assert (f"Node {node}" if row["is_leaf"] else f"Node {node}, n = {row['n']}") in shown
    assert [t.get_text() for t in figure.texts[:3]] == ["Node 1, n = 600", root["variable"], "p < 0.001"]
    x_position = {t.get_text(): t.get_position()[0] for t in figure.texts[::-1]}
    cut = f"{root['cut'] + 0:g}".replace("-", "\N{MINUS SIGN}")
    assert x_position[f"≤ {cut}"] < x_position["Node 1, n = 600"] < x_position[f"> {cut}"]


def test_means_with_calibrated_intervals_replace_boxes_without_rows(tree, monkeypatch):
    def raise_rows_not_saved(*_):
        raise RowsNotSaved("no rows")

    monkeypatch.setattr(conditional_plots, "TrainingRows", raise_rows_not_saved)
    for axes, rows in zip(check_layout(tree.plot()).axes, split_by_leaf(tree, DATA), strict=True):
        assert get_points(axes, "estimates")[1] == pytest.approx(rows["y"].mean())
        leaf = tree.predict(rows, "node").iloc[0]
        assert get_segments(axes)[0, :, 1] == pytest.approx(tree.confint().loc[(leaf, "y")].tolist())
    with pytest.raises(RowsNotSaved):
        tree.plot(leaves="box")


def test_inner_panels_hold_all_rows_below_them_and_maxdepth_keeps_the_ids(tree):
    figure = check_layout(tree.plot(inner=True, maxdepth=1))
    left = DATA["x"] <= tree.nodes.loc[1, "cut"]
    medians = [get_points(axes, "median")[1, 0] for axes in figure.axes]
    assert medians == pytest.approx([DATA["y"].median(), DATA["y"][left].median(), DATA["y"][~left].median()])
    assert {f"Node {i}" for i in tree.nodes.query("depth == 1").index} <= set(get_words(figure))
    assert not check_layout(tree.plot(leaves="none", inner="summary")).axes


def test_weighted_boxes_and_bars_of_several_outcomes_with_awkward_names():
    region = np.random.default_rng(3).integers(15, size=N)
    weight = np.random.default_rng(4).integers(0, 4, N)
    y = 4 * (region % 2) + NOISE
    grade = np.array(["$a$", "<b>", "c"])[np.digitize(y, [1, 4])]
    data = pd.DataFrame({COST: y, "grade": grade, "region $": REGIONS[region], "w": weight})
    tree = jt.ctree(f"`{COST}` + grade ~ .", data, weights="w", maxdepth=1, multiway=True)
    figure = check_layout(tree.plot(orientation="vertical"))
    repeated = data.loc[data.index.repeat(weight)]
    for boxes, bars, (_, rows) in zip(
        figure.axes[::2], figure.axes[1::2], repeated.groupby("region $"), strict=True
    ):
        assert get_points(boxes, "median")[1] == pytest.approx(rows[COST].median())
        fractions = [(rows["grade"] == level).mean() for level in ("$a$", "<b>", "c")]
        assert [bar.get_height() for bar in bars.patches] == pytest.approx(fractions)
    assert {*REGIONS, COST, "$a$"} <= set(get_words(figure))
    counts = [int(t.get_text()) for t in check_layout(tree.plot("observed")).axes[1].texts]
    predicted = tree.predict(repeated)["grade"]
    assert (
        counts
        == pd.crosstab(repeated["grade"].to_numpy(), predicted.array, dropna=False).values.ravel().tolist()
    )


def test_branches_count_levels_whatever_their_text():
    names = np.array([f"ward {i:02}, east" for i in range(40)])
    data = DATA.assign(ward=names[np.arange(N) % 40], y=1.0 * (np.arange(N) % 40 >= 20))
    tree = jt.ctree("y ~ ward", data, multiway=True)
    splits = tree._nodes.splits
    assert format_branches(tree._nodes, tree._model.predictors, np.array([1])) == [names[0]]
    for left, rest in ((20, ""), (35, " and 5 more")):
        splits.sides[0, :40] = np.where(np.arange(40) < left, LEFT, RIGHT)
        (rule,) = format_branches(tree._nodes, tree._model.predictors, np.array([1]))
        assert rule == ", ".join(names[: min(left, 30)]) + rest


def test_surrogates_show_the_values_that_go_left():
    side = np.where(X + NOISE / 2 > 0, "high", "low")
    data = DATA.assign(z=-X + NOISE.round(1) / 10, side=side, y=1.0 * (X > 0))
    tree = jt.ctree("y ~ x + z + side", data, maxsurrogate=2)
    cut = tree.surrogates()["cut"].iloc[0]
    by_z = np.mean((data["z"] > cut) == (X <= 0))
    by_side = np.mean((side == "low") == (X <= 0))
    assert [t.get_text() for t in check_layout(tree.plot(inner="surrogates")).texts[3:5]] == [
        f"z > {text.use_minus_signs(f'{cut:.4g}')} ({by_z:.0%})",
        f"side = low ({by_side:.0%})",
    ]


def test_split_statistics_say_where_missing_rows_go():
    missing = Z > 1
    level = np.arange(N) % 6
    data = DATA.assign(x=DATA["x"].mask(missing), f=pd.Categorical(level), y=NOISE + 4 * missing)
    tree = jt.ctree("y ~ x + f", data.assign(f=data["f"].mask(missing)), mia=True, maxdepth=1)
    apart, cuts, subsets = check_layout(tree.plot("splits", variable=["x", "f"])).axes
    best = (N - 1) * np.corrcoef(missing, data["y"])[0, 1] ** 2
    assert (
        apart.patches[0].get_width() == pytest.approx(best) and get_points(cuts, "statistic")[1].max() < best
    )
    table = tree.split_statistics(1, "f").nlargest(15, "statistic")
    labels = [label.get_text() for label in subsets.get_yticklabels()]
    assert [label.endswith("or missing") for label in labels] == table["missing_left"].tolist()


def test_survival_curves_are_kaplan_meiers():
    data = DATA.assign(time=np.exp(-DATA["y"] / 2).round(2), event=np.random.default_rng(5).random(N) < 0.8)
    tree = jt.ctree("Surv(time, event) ~ x + z", data, maxdepth=1)
    for axes, rows in zip(check_layout(tree.plot()).axes, split_by_leaf(tree, data), strict=True):
        expected = stats.ecdf(stats.CensoredData.right_censored(rows["time"], ~rows["event"])).sf
        assert get_points(axes, "survival")[:, 1:] == pytest.approx(
            np.array([expected.quantiles, expected.probabilities])
        )
        assert set(get_points(axes, "censored")[0]) == set(rows["time"][~rows["event"]])


@pytest.mark.parametrize("maxdepth", [0, 5])
def test_one_leaf_and_thirty_fit_the_page(staircase, maxdepth):
    assert len(check_layout(staircase.plot(maxdepth=maxdepth)).axes) == 2**maxdepth


def test_a_horizontal_tree_widens_its_panels_within_seven_inches(staircase):
    figure = check_layout(staircase.plot(maxdepth=4))
    assert len(figure.axes) == 16 and figure.get_figwidth() <= 7
    assert figure.axes[0].get_position().width * figure.get_figwidth() > 1.6  # unwidened, it is 1.33


def test_the_warning_of_small_text_names_the_users_line(staircase):
    with pytest.warns(UserWarning, match="only with fontsize") as caught:
        staircase.plot(maxdepth=2, figsize=(1, 1))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "variables", "expected"),
    [
        ("(Intercept)", [], "Intercept"),
        ("armB", ["arm"], "Treatment: new"),
        ("armB:time", ["arm", "time"], "(Treatment: new) \N{MULTIPLICATION SIGN} time"),
    ],
)
def test_a_pooled_coefficient_is_named_in_words(name, variables, expected):
    term = tuple(parse_expression(variable, variables) for variable in variables)
    with apply_options({"labels": {"arm": "Treatment", "B": "new"}}):
        assert describe_regressor(Regressor(name, term, None)) == expected


def test_a_huge_tree_is_rejected_with_a_depth_that_works(staircase):
    with pytest.raises(ValueError, match=r"200 leaves; the limit is 128.*plot\(maxdepth=7\)"):
        staircase.plot()
    assert not pyplot.get_fignums()


@pytest.mark.parametrize("orientation", ["vertical", "horizontal"])
@pytest.mark.parametrize("seed", range(2))
def test_any_shape_of_tree_with_any_lengths_of_text_has_no_overlap(seed, orientation):
    rng = np.random.default_rng(seed)
    nodes = []
    names = ["x", "age", LONG, COST, ", ".join(REGIONS), "W" * 40]

    def grow(parent, depth):
        index = len(nodes)
        is_inner = depth < 3 and rng.random() < 1 - depth / 4
        panels = create_class_bars(np.array([[0.3, 0.7]]), rng.choice(names[:4], 2), rng.choice(names[:4]))
        has_panel = rng.random() < 0.3 if is_inner or orientation == "vertical" else True
        rule, heading = rng.choice(names, 2)
        nodes.append(DiagramNode(parent, rule * (parent >= 0), heading, ["n = 1"], panels * has_panel))
        for _ in range(rng.choice([2, 2, 3]) * is_inner):
            grow(index, depth + 1)

    grow(-1, 0)
    assert sum(
        text.endswith("n = 1") for text in get_words(check_layout(draw_tree(nodes, orientation=orientation)))
    ) == len(nodes)


def test_split_statistics_and_observed_values(tree):
    (axes,) = check_layout(tree.plot("splits", node=1)).axes
    cuts, statistics = get_points(axes, "statistic")
    expected = [(N - 1) * np.corrcoef(cut >= X, DATA["y"])[0, 1] ** 2 for cut in cuts]
    assert statistics == pytest.approx(expected)
    assert get_points(axes, "selected")[0, 0] == cuts[statistics.argmax()]
    actual = get_points(check_layout(tree.plot("observed")).axes[0], "points")
    expected = np.array([DATA["y"].groupby(tree.predict(DATA, type="node")).transform("mean"), DATA["y"]])
    assert actual[:, np.lexsort(actual.round(9))] == pytest.approx(expected[:, np.lexsort(expected.round(9))])


def test_partial_scatter_plots_treatment_means_and_effects(monkeypatch):
    data = DATA.assign(arm=np.where(np.arange(N) % 3 == 0, "new", "old"))
    tree = jt.lmtree("y ~ z + arm | x", data, maxdepth=1)
    figure = check_layout(tree.plot())
    effects = check_layout(tree.plot(leaves="effects"))
    for i, rows in enumerate(split_by_leaf(tree, data)):
        design = np.column_stack([np.ones(len(rows)), rows["z"], rows["arm"] == "old"])
        beta = np.linalg.lstsq(design, rows["y"])[0]
        x, y = get_points(figure.axes[2 * i], "fit")
        assert y == pytest.approx(beta[0] + beta[1] * x + beta[2])  # "old" is the commonest arm
        partial = rows["y"] + beta[2] * (rows["arm"] == "new")
        assert get_points(figure.axes[2 * i], "points") == pytest.approx(np.array([rows["z"], partial]))
        means = beta[0] + beta[1] * rows["z"].mean() + np.array([0, beta[2]])
        assert get_points(figure.axes[2 * i + 1], "fit")[1] == pytest.approx(means)
        interval = tree.confint().xs("armold", level="term").iloc[i]
        assert get_segments(effects.axes[2 * i + 1])[0, :, 1] == pytest.approx(interval.tolist())
    for kind in ("coefficients", "observed"):
        check_layout(tree.plot(kind))

    def raise_rows_not_saved(*_):
        raise RowsNotSaved("no rows")

    monkeypatch.setattr(node_models, "PartialFits", raise_rows_not_saved)
    assert get_words(check_layout(tree.plot())) == get_words(effects)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (np.arange(3) + 20240101, ["20240101", "20240102", "20240103"]),
        (pd.date_range("2024-01-01", periods=3, tz="UTC"), ["2024-01-01", "2024-01-02", "2024-01-03"]),
    ],
)
def test_a_regressors_levels_are_named_as_in_the_data(values, labels):
    tree = jt.lmtree("y ~ factor(wave) | x", DATA.assign(wave=values[np.arange(N) % 3]), maxdepth=1)
    assert [label.get_text() for label in tree.plot().axes[0].get_xticklabels()] == labels


def test_a_binary_outcome_shows_each_arms_proportion():
    data = DATA.assign(arm=np.arange(N) % 2, well=DATA["y"] > 1)
    tree = jt.glmtree("well ~ arm | x", data, family="binomial", maxdepth=1)
    for axes, rows in zip(check_layout(tree.plot()).axes, split_by_leaf(tree, data), strict=True):
        fractions = rows.groupby("arm")["well"].mean().tolist()
        assert [bar.get_height() for bar in axes.patches] == pytest.approx(fractions)
        assert get_points(axes, "fit")[1] == pytest.approx(fractions, rel=1e-5)


def test_growth_curves_join_each_subjects_visits(mixed_tree, visits):
    figure = check_layout(mixed_tree.plot())
    for axes, rows in zip(figure.axes, split_by_leaf(mixed_tree, visits), strict=True):
        assert get_segments(axes, "subjects").reshape(-1, 2) == pytest.approx(rows[["time", "y"]].to_numpy())
        x, y = get_points(axes, "fit")
        assert y == pytest.approx(np.polyval(np.polyfit(rows["time"], rows["y"], 1), x))  # as it is balanced
    assert not find_artists(mixed_tree.plot(leaves="scatter").axes[0], "subjects")


def test_random_effects_and_diagnostics(mixed_tree, visits):
    model = mixed_tree.mixed
    effects = mixed_tree.ranef().sort_values("estimate")
    residuals, normal, random = check_layout(model.plot()).axes
    fitted = mixed_tree.predict(visits)
    assert get_points(residuals, "points") == pytest.approx(np.array([fitted, visits["y"] - fitted]))
    assert get_points(normal, "points")[0] == pytest.approx(stats.norm.ppf((np.arange(400) + 0.5) / 400))
    assert get_points(random, "points")[1] == pytest.approx(effects["estimate"])
    expected = stats.norm.interval(0.95, effects["estimate"], effects["se"])
    assert (
        pytest.approx(np.array(expected))
        == get_segments(check_layout(mixed_tree.plot("ranef")).axes[0])[..., 0].T
    )
    slopes = model.coef_table().filter(like="time", axis=0)
    expected = stats.t.interval(0.95, slopes["df"], slopes["estimate"], slopes["se"])
    assert (
        pytest.approx(np.array(expected))
        == get_segments(check_layout(model.plot("coefficients")).axes[1])[..., 0].T
    )
    assert get_points(check_layout(model.plot("observed")).axes[0], "points")[1] == pytest.approx(visits["y"])


def test_pins_and_the_pruning_path():
    data = DATA.assign(a=DATA["y"] > 1, b=DATA["y"] + np.random.default_rng(6).normal(size=N) > 2)
    tree = jt.multibinary_tree("a + b ~ x + z", data, criterion="determinant", maxdepth=2, folds=2)
    for axes, rows in zip(check_layout(tree.plot()).axes, split_by_leaf(tree, data), strict=True):
        assert get_points(axes, "rates")[1] == pytest.approx(rows[["a", "b"]].mean())
        assert get_points(axes, "overall")[1] == pytest.approx(data[["a", "b"]].mean())
    (axes,) = check_layout(tree.plot("path")).axes
    path = tree.path()
    assert get_points(axes, "estimates") == pytest.approx(np.array([path.index, path["cv_cost"]]))
    assert get_points(axes, "selected")[0, 0] == tree.n_leaves


def test_importance_is_ranked_and_forests_predict_out_of_bag():
    forest = jt.cforest("y ~ z + x", DATA, ntree=25, maxdepth=2, seed=1)
    (axes,) = check_layout(forest.plot()).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["x", "z"]
    assert [bar.get_width() for bar in axes.patches] == forest.importance()[["x", "z"]].tolist()
    usage = sorted(forest.nodes["variable"].value_counts() / 25, reverse=True)
    assert [bar.get_width() for bar in forest.plot("usage").axes[0].patches] == pytest.approx(usage)
    assert get_points(check_layout(forest.plot("observed")).axes[0], "points")[0] == pytest.approx(
        forest.oob_predict()
    )


def test_traces_end_at_the_imputed_values(discovery):
    imputations = discovery.imputations.discover
    is_missing = discovery.halves.discover["x"].isna()
    means, sds = (get_segments(axes, "chains")[:, -1, 1] for axes in check_layout(imputations.plot()).axes)
    assert means == pytest.approx([frame["x"][is_missing].mean() for frame in imputations], rel=1e-5)
    assert sds == pytest.approx([frame["x"][is_missing].std() for frame in imputations], rel=1e-5)
    with pytest.raises(ValueError, match="'y' was not imputed"):
        imputations.plot(columns="y")


def test_a_discovery_marks_the_confirmed_splits(discovery):
    splits = discovery.confirmation.splits
    nodes = discovery.confirmation.nodes
    assert 0 < splits["confirmed"].sum() < len(splits)
    figure = check_layout(discovery.plot(orientation="vertical"))
    verdicts = [t.get_text() for t in figure.texts if t.get_text().endswith(("confirmed", "tested"))]
    assert [verdict == "confirmed" for verdict in verdicts] == splits["confirmed"].tolist()
    assert [get_points(axes, "estimates")[1, 0] for axes in figure.axes] == pytest.approx(
        nodes["estimate"], nan_ok=True
    )

    (axes,) = check_layout(discovery.confirmation.plot()).axes
    solid = find_artists(axes, "intervals")[0].get_segments()
    assert np.array(solid)[..., 0] == pytest.approx(
        splits[splits["confirmed"]][["lower", "upper"]].to_numpy()
    )
    check_layout(discovery.plot("leaves"))

    # The pruned tree's nodes have new ids, but still the estimates of their held-out rows.
    held_out = discovery.imputations.confirm
    expected = np.mean(
        [[rows["y"].mean() for rows in split_by_leaf(discovery.pruned, f)] for f in held_out], axis=0
    )
    assert [
        get_points(axes, "estimates")[1, 0] for axes in discovery.plot("pruned", orientation="vertical").axes
    ] == pytest.approx(expected)


def get_heights(axes):
    return [path.vertices[:, 1].max() for path in find_artists(axes, "counts")[0].get_paths()]


def test_an_overview_of_equal_trees_has_one_tick():
    (axes,) = draw_overview(pd.DataFrame({"status": "ok", "n": [3, 3]}), {"n": "Leaves"}, ["n"]).axes
    assert axes.get_xticks().tolist() == [3] and get_heights(axes) == [2]


def test_a_batchs_overview_counts_the_datasets_that_were_fitted():
    x, z, noise = np.random.default_rng(1).normal(size=(3, 20, 100))
    y = np.where(np.arange(20)[:, None] == 0, np.nan, 0.5 * (x > 0) + noise)
    fits = jt.ctree("y ~ x + z", jt.Batch({"x": x, "z": z, "y": y}))
    figure = check_layout(fits.plot())
    sizes = [fits[i].n_leaves for i in range(1, 20)]
    assert get_heights(figure.axes[0]) == np.bincount(sizes)[1:].tolist()
    assert sum(bar.get_width() for bar in figure.axes[1].patches) == 19
    assert "20 datasets; 1 failed and left out" in get_words(figure)
    table = pd.DataFrame({"status": "ok", "estimate_$x": x[0], "se_$x": 1.0, "sd_g": 0.0, "sigma": np.nan})
    assert [sum(get_heights(axes)) for axes in check_layout(draw_estimates_overview(table, {})).axes] == [
        100,
        100,
    ]


@pytest.mark.parametrize(
    ("panels", "series", "x"), [(1, 1, [200, 50, 100]), (2, 12, ["a", LONG, "$c$"]), (7, 1, [1, 10, 1000])]
)
def test_estimates_by_condition(panels, series, x):
    names = REGIONS[:series] if series > 1 else [""]
    frame = pd.DataFrame([(value, name) for name in names for value in x], columns=["x", "series"])
    frame = frame.assign(estimate=np.random.default_rng(7).random(len(frame)), se=0.1)
    titles = [f"${i}$" for i in range(panels)]
    by_size = frame.set_index("x").rename_axis("size")
    figure = check_layout(draw_by_condition(dict.fromkeys(titles, by_size), {titles[-1]: 0.05}))
    axes = figure.axes[-1]
    assert len(figure.axes) == panels and {"size", *filter(None, names)} <= set(get_words(figure))
    assert np.sort(get_segments(axes)[:, 0, 1]) == pytest.approx(np.sort(frame["estimate"] - 0.196))
    assert get_points(axes, "reference")[1, 0] == 0.05
    labels = ["".join(label.get_text().split()) for label in axes.get_xticklabels()]
    positions, estimates = get_points(axes, "estimates")
    nearest = [labels[abs(axes.get_xticks() - x_position).argmin()] for x_position in positions]
    assert set(zip(nearest, estimates, strict=True)) == set(
        zip(map(str, frame["x"]), frame["estimate"], strict=True)
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kind": "pie"}, ValueError, "kind='pie' is not one of 'tree', 'splits', 'observed'"),
        ({"leaves": "pins"}, ValueError, "leaves='pins' is not one of 'box', 'mean', 'summary', 'none'"),
        ({"inner": 3}, ValueError, "inner=3 is not one of"),
        ({"maxdepth": -1}, ValueError, "maxdepth=-1"),
        ({"node": 1}, TypeError, "no option 'node'; it takes leaves, inner, maxdepth"),
        ({"kind": "splits", "node": 99}, ValueError, "there is no node 99"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(tree, arguments, error, message):
    with pytest.raises(error, match=message):
        tree.plot(**arguments)
    assert not pyplot.get_fignums()


def test_the_users_settings_are_neither_changed_nor_in_the_way(tree):
    user_params = {
        "font.size": 20,
        "font.family": "monospace",
        "xtick.labelsize": 18,
        "figure.autolayout": True,
    }
    pyplot.close(tree.plot())  # pyplot chooses its backend
    with matplotlib.rc_context(user_params | {"text.usetex": True, "svg.fonttype": "none"}):
        before = dict(matplotlib.rcParams)
        figure = check_layout(tree.plot())
        assert dict(matplotlib.rcParams) == before and pyplot.get_fignums() == [figure.number]
        files = {kind: io.BytesIO() for kind in ("png", "pdf", "svg")}
        for kind, file in files.items():
            figure.savefig(file, format=kind)
    assert "p < 0.001" in list(ElementTree.fromstring(files["svg"].getvalue()).itertext())


def test_a_notebook_that_shows_the_figure_as_a_value_does_not_show_it_again(tree, monkeypatch):
    figure = tree.plot()
    assert figure._repr_mimebundle_() == {} and pyplot.get_fignums()
    monkeypatch.setattr(matplotlib, "get_backend", lambda: "inline")
    assert figure._repr_mimebundle_() == {} and not pyplot.get_fignums()


def test_thinning_keeps_the_extremes_and_leaves_no_value_far_from_a_retained_one():
    values = np.sort(np.random.default_rng(8).standard_cauchy(100_000))
    retained = values[thin_sorted(values, 200)]
    assert len(retained) <= 201 and (retained[0], retained[-1]) == (values[0], values[-1])
    assert (values - retained[retained.searchsorted(values, side="right") - 1]).max() <= np.ptp(values) / 99


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1, 1e5, 1e40])
def test_written_numbers_read_back_as_their_values(scale):
    def read(label):
        return float(label.replace("\N{MINUS SIGN}", "-").replace(",", ""))

    for ticks in (scale * np.arange(-2, 3) / 4, scale * (1e6 + np.arange(3) / 2)):
        assert list(map(read, text.format_ticks(ticks))) == pytest.approx(ticks, rel=1e-12, abs=0)
    number_format = choose_format(-1.23456 * scale, 0.02 * scale)
    assert read(format(-1.23456 * scale, number_format)) == pytest.approx(-1.23456 * scale, rel=1e-3, abs=0)
