"""Intervals that allow for the search, and the treatment effects of rows."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import stats
from trial_support import ROW_COUNT, TRIAL

import jaxtree as jt
from jaxtree.inference import resample_fits
from jaxtree.inference.calibration import select_leaves
from jaxtree.inference.model_ratios import compute_model_ratios
from jaxtree.inference.refitting import create_refitter

VARIABLES = "age + bmi + sex"


@pytest.fixture(scope="module")
def linear_tree():
    return jt.lmtree(f"y ~ arm | {VARIABLES}", TRIAL, maxdepth=1)


@pytest.fixture(scope="module")
def mixed_tree():
    return jt.lmertree(f"y ~ arm | site | {VARIABLES}", TRIAL, maxdepth=1)


def reload(tree, directory, **options):
    tree.save(directory / "tree", **options)
    return jt.load(directory / "tree")


def get_inflation(tree):
    table = tree.coef_table()
    intervals = tree.confint()
    return (intervals["upper"] - intervals["lower"]) / (2 * stats.t.ppf(0.975, table["df"]) * table["se"])


def test_intervals_cover_the_leaf_means_after_a_weak_split():
    rng = np.random.default_rng(0)
    z1, z2, z3, noise = rng.normal(size=(4, 400, 150))
    batch = jt.Batch({"y": 0.3 * (z1 > 0) + noise, "z1": z1, "z2": z2, "z3": z3})
    fits = jt.ctree("y ~ .", batch)
    nodes = fits.predict(batch, "node")
    is_covered = []
    is_nominally_covered = []
    for i in np.flatnonzero(fits.table()["n_leaves"] > 1)[:60]:
        for (node, _), (lower, upper) in fits[i].confint().iterrows():
            y = batch.array("y")[i, nodes[i] == node]
            truth = 0.3 * (z1[i, nodes[i] == node] > 0).mean()
            is_covered.append(lower <= truth <= upper)
            is_nominally_covered.append(stats.ttest_1samp(y, truth).pvalue > 0.05)
    assert np.mean(is_nominally_covered) < 0.8
    assert 0.87 < np.mean(is_covered) < 1


def test_intervals_cover_the_small_leaves_of_false_splits():
    z1, z2, z3, noise = np.random.default_rng(1).normal(size=(4, 1500, 150))
    batch = jt.Batch({"y": 2 * (z1 > 0) + noise, "z1": z1, "z2": z2, "z3": z3})
    fits = jt.ctree("y ~ .", batch)
    nodes = fits.predict(batch, "node")
    is_covered = []
    for i in np.flatnonzero(fits.table()["n_leaves"] == 3)[:70]:
        node = np.argmin(np.where(counts := np.bincount(nodes[i]), counts, np.inf))
        lower, upper = fits[i].confint().loc[(node, "y"), :]
        is_covered.append(lower <= 2 * (z1[i, nodes[i] == node] > 0).mean() <= upper)
    assert np.mean(is_covered) > 0.88


@pytest.mark.parametrize("name", ["linear_tree", "mixed_tree"])
def test_ratios_compare_a_resample_with_the_sample_in_its_subgroups(name, request):
    refitter = create_refitter(request.getfixturevalue(name))
    resamples = refitter.sample.draw_resamples(range(100), 0)
    fits = refitter.fit(resamples.batch)
    leaves = select_leaves(fits)
    ratios = compute_model_ratios(refitter, ["(Intercept)", "armB"], resamples, fits, leaves).ratios[:2, 1]
    sample = TRIAL.assign(leaf=pd.Categorical(fits[0].predict(TRIAL, "node")))
    formula = "y ~ 0 + leaf + leaf:arm" + " + (1 | site)" * (name == "mixed_tree")
    target = jt.lmer(formula, sample).coef_table()["estimate"].to_numpy()[2:]
    table = fits[0].coef_table().xs("armB", level="term")
    assert ratios == pytest.approx(((table["estimate"] - target) / table["se"]).to_numpy(), abs=1e-3)


def test_intervals_are_centred_wider_and_agree_with_the_p_values(mixed_tree):
    intervals = mixed_tree.confint()
    assert intervals.index.equals(mixed_tree.coef_table().index)
    assert intervals.mean(axis=1).to_numpy() == pytest.approx(mixed_tree.coef_table()["estimate"])
    assert get_inflation(mixed_tree).between(1 - 1e-9, 1.7).all()
    p_value = float(mixed_tree.to_table()["p"].iloc[0])
    assert abs(mixed_tree.confint(1 - p_value).loc[(2, "armB")]).min() < 1e-3
    assert f"{intervals.loc[(3, 'armB'), 'lower']:.3f}"[:-1] in mixed_tree.summary()
    assert "conditional on the tree" in mixed_tree.summary()


def test_intervals_depend_on_neither_row_order_nor_batch_nor_chunks(linear_tree, monkeypatch):
    shuffled = TRIAL.sample(frac=1, random_state=0)
    fits = jt.lmtree(
        f"y ~ arm | {VARIABLES}", jt.Batch.from_frames([TRIAL.assign(y=np.nan), shuffled]), maxdepth=1
    )
    monkeypatch.setattr(resample_fits, "_MAX_CHUNK_CELLS", 50 * ROW_COUNT * 5)
    intervals = fits.confint()
    assert intervals.index.names == ["dataset", "node", "term"]
    assert_frame_equal(intervals.loc[1], linear_tree.confint())
    assert fits[1]._calibration is not None


def test_a_tree_with_no_split_has_the_textbook_interval(tmp_path):
    tree = jt.ctree("y + well ~ bmi", TRIAL, maxdepth=0)
    expected = stats.ttest_1samp(TRIAL["y"], 0).confidence_interval(0.9)
    wilson = stats.binomtest(TRIAL["well"].sum(), ROW_COUNT).proportion_ci(0.9, "wilson")
    for intervals in (reload(tree, tmp_path).confint(0.9), tree.confint(0.9)):
        assert intervals.loc[(1, "y")].tolist() == pytest.approx(expected)
        assert intervals.loc[(1, "well: True")].tolist() == pytest.approx(wilson)


def test_clusters_and_imputations_widen_the_interval_of_a_mean():
    clustered = jt.ctree("y ~ bmi", TRIAL, maxdepth=0, cluster="site").confint()
    expected = stats.ttest_1samp(TRIAL.groupby("site")["y"].mean(), 0).confidence_interval()
    assert clustered.iloc[0].tolist() == pytest.approx(expected)
    copies = [TRIAL.assign(y=TRIAL["y"] + shift) for shift in (-0.1, 0, 0.1)]
    pooled = jt.pool([jt.lmer("y ~ 1", copy) for copy in copies]).coef_table().iloc[0]
    expected = stats.t.interval(0.95, pooled["df"], pooled["estimate"], pooled["se"])
    assert jt.ctree("y ~ bmi", copies, maxdepth=0).confint().iloc[0].tolist() == pytest.approx(
        expected, rel=1e-2
    )


def test_the_median_time_has_the_limits_of_the_log_log_band():
    data = TRIAL.assign(time=np.exp(TRIAL["y"] / 3), event=TRIAL["bmi"] < 29)
    sample = stats.CensoredData.right_censored(data["time"], ~data["event"])
    with pytest.warns(RuntimeWarning, match="undefined"):
        band = stats.ecdf(sample).sf.confidence_interval(method="log-log")
    expected = [limit.quantiles[limit.probabilities <= 0.5].min() for limit in band]
    assert jt.ctree("Surv(time, event) ~ bmi", data, maxdepth=0).confint().iloc[0].tolist() == expected


def test_resampled_clusters_are_whole_and_distinct(mixed_tree):
    resamples = create_refitter(mixed_tree).sample.draw_resamples(range(3), 0)
    resample = resamples.batch[1]
    assert resample.groupby("site").size().tolist() == [20] * 20
    sums = resample.groupby("site")["y"].sum().round(6)
    assert sums.isin(TRIAL.groupby("site")["y"].sum().round(6)).all() and sums.duplicated().any()


def test_frequency_weights_resample_cases_and_few_clusters_stay():
    counts = TRIAL.groupby(["well", "arm", "sex"]).size().rename("count").reset_index()
    resamples = create_refitter(jt.ctree("well ~ arm + sex", counts, weights="count")).sample.draw_resamples(
        range(2), 0
    )
    assert resamples.batch.array("count").sum(1).tolist() == [ROW_COUNT] * 2
    data = TRIAL.assign(site=TRIAL["site"] // 5)
    resamples = create_refitter(jt.ctree("y ~ bmi", data, cluster="site")).sample.draw_resamples(range(2), 0)
    assert resamples.batch[0].groupby("site").size().tolist() == [100] * 4


def test_refits_keep_the_samples_centres_and_contrasts():
    tree = jt.lmtree("y ~ arm + scale(bmi) | log(age)", TRIAL, maxdepth=1, contrasts={"arm": [[-1], [1]]})
    refitter = create_refitter(tree)
    resamples = refitter.sample.draw_resamples(range(1), 0)
    data = resamples.batch[0]
    columns = [
        np.ones(ROW_COUNT),
        2.0 * (data["arm"] == "B") - 1,
        (data["bmi"] - TRIAL["bmi"].mean()) / TRIAL["bmi"].std(),
    ]
    expected = np.linalg.lstsq(np.column_stack(columns), data["y"])[0]
    assert refitter.fit(resamples.batch, maxdepth=0).coef().iloc[0].tolist() == pytest.approx(expected)


def test_saved_trees_keep_their_intervals_or_say_what_they_need(linear_tree, tmp_path):
    assert_frame_equal(reload(linear_tree, tmp_path).to_table(), linear_tree.to_table())
    pruned = reload(linear_tree, tmp_path).prune(maxdepth=1)
    assert "fit the tree again" in pruned.summary()
    tree = jt.ctree("y ~ age + arm", TRIAL)
    with pytest.raises(jt.RowsNotSaved, match=r"call confint\(\) before save"):
        reload(tree, tmp_path).confint()
    assert_frame_equal(reload(tree, tmp_path, rows=True).confint(), tree.confint())
    assert_frame_equal(reload(tree, tmp_path).confint(), tree.confint())


def test_each_rows_effect_is_its_leafs(mixed_tree):
    patients = TRIAL[["age", "bmi", "sex"]].iloc[::-7]
    effects = mixed_tree.predict_effect(patients, "arm", 0.9)
    assert effects.index.equals(patients.index)
    assert effects["node"].equals(mixed_tree.predict(patients, "node"))
    expected = mixed_tree.confint(0.9).xs("armB", level="term").loc[effects["node"]]
    assert effects[["lower", "upper"]].to_numpy() == pytest.approx(expected.to_numpy())
    reverse = mixed_tree.predict_effect(patients, "arm", 0.9, values=("B", "A"))
    assert reverse["lower"].to_numpy() == pytest.approx(-effects["upper"])


@pytest.mark.parametrize("formula", ["y ~ arm * bmi | site | age", "y ~ arm * bmi | age"])
def test_an_effect_that_depends_on_a_regressor(formula):
    tree = (jt.lmertree if "site" in formula else jt.lmtree)(formula, TRIAL, maxdepth=0)
    effect = tree.predict_effect(pd.DataFrame({"bmi": [30.0], "age": 40}), "arm").iloc[0]
    centred = jt.lmer("y ~ arm * I(bmi - 30)" + " + (1 | site)" * ("site" in formula), TRIAL)
    assert effect[["lower", "upper"]].tolist() == pytest.approx(
        centred.confint().loc["armB"].tolist(), rel=1e-3
    )


def test_a_glmm_tree_predicts_its_own_rows(mixed_tree):
    assert mixed_tree.predict().to_numpy() == pytest.approx(mixed_tree.predict(TRIAL))
    assert mixed_tree.predict(type="node").equals(mixed_tree.predict(TRIAL, "node"))
    assert mixed_tree.residuals().to_numpy() == pytest.approx(TRIAL["y"] - mixed_tree.predict(TRIAL))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tree: tree.confint(95), "level=95"),
        (lambda tree: tree.confint(1), "level=1"),
        (lambda tree: tree.predict_effect(TRIAL, "sex"), r"treatment='sex' is not a regressor.*\['arm'\]"),
        (lambda tree: tree.predict_effect(TRIAL, "arm", values=("A", "C")), "among the levels"),
        (lambda tree: tree.predict_effect(TRIAL, "arm", values=("A", "A")), "two different values"),
        (lambda tree: tree.to_table(exponentiate=True), "needs estimates that are logarithms"),
        (lambda _: jt.ctree("y ~ age + arm", TRIAL).predict_effect(TRIAL, "arm"), "fit one with lmtree"),
    ],
)
def test_bad_arguments_are_named(linear_tree, call, message):
    with pytest.raises(ValueError, match=message):
        call(linear_tree)
