"""Model-based and GLMM trees on imputations, and `discover_confirm` with them."""

import numpy as np
import pandas as pd
import pytest
from plot_support import check_layout, get_words

import jaxtree as jt

ROW_COUNT = 480
SITE = np.arange(ROW_COUNT) // 12
FORMULA = "y ~ arm | site | z + w + f"


def generate_trial(seed, effect=2.0):
    """The treatment adds `effect` where z > 0."""
    rng = np.random.default_rng(seed)
    z, w, error = rng.normal(size=(3, ROW_COUNT))
    arm = rng.integers(2, size=ROW_COUNT)
    y = effect * arm * (z > 0) + rng.normal(size=40)[SITE] + error
    return pd.DataFrame(
        {"y": y, "arm": arm, "z": z, "w": w, "f": rng.choice(list("abc"), ROW_COUNT), "site": SITE}
    )


def perturb(data, m=4):
    """Completed frames that differ in a fifth of y and z, as imputations do."""
    rng = np.random.default_rng(0)
    is_imputed = rng.random((ROW_COUNT, 2)) < 0.2
    noise = rng.normal(size=(m, ROW_COUNT, 2)) * is_imputed
    return [data.assign(y=data["y"] + error[:, 0], z=data["z"] + error[:, 1]) for error in noise]


TRIAL = generate_trial(0)
FRAMES = perturb(TRIAL)


@pytest.fixture(scope="module")
def tree():
    return jt.lmertree(FORMULA, FRAMES)


@pytest.mark.parametrize(("fitter", "formula"), [(jt.lmtree, "y ~ arm | z + w + f"), (jt.lmertree, FORMULA)])
def test_equal_imputations_give_the_tree_of_complete_data(fitter, formula):
    expected = fitter(formula, TRIAL)
    actual = fitter(formula, [TRIAL] * 4)
    pd.testing.assert_frame_equal(actual.nodes, expected.nodes, rtol=1e-3)
    pd.testing.assert_frame_equal(actual.tests(1), expected.tests(1), rtol=1e-3)
    columns = ["estimate", "se"]
    pd.testing.assert_frame_equal(actual.coef_table()[columns], expected.coef_table()[columns], rtol=1e-4)
    assert "pooled over 4 imputations" in str(actual)


def fit_leaf_models(tree, formula):
    return [
        jt.lmer(formula, frame.assign(leaf=tree.predict(frame, type="node").astype(str))) for frame in FRAMES
    ]


def test_estimates_and_variance_components_follow_rubins_rules(tree):
    assert (
        tree.nodes["variable"].iloc[0] == "z" and tree.n_leaves == 2 and tree.nodes["n"].iloc[0] == ROW_COUNT
    )
    fits = fit_leaf_models(tree, "y ~ 0 + leaf + leaf:arm + (1 | site)")
    expected = jt.pool(fits).coef_table().iloc[[0, 2, 1, 3]]
    np.testing.assert_allclose(tree.coef_table()[["estimate", "se"]], expected[["estimate", "se"]], rtol=1e-4)
    complete_df = np.mean([fit.coef_table()["df"].iloc[[0, 2, 1, 3]] for fit in fits], axis=0)
    riv = expected["riv"]
    expected_df = (1 + riv) ** 2 / (riv**2 / (len(FRAMES) - 1) + 1 / complete_df)
    np.testing.assert_allclose(tree.coef_table()["df"], expected_df, rtol=0.06)
    assert tree.sigma**2 == pytest.approx(np.mean([fit.sigma**2 for fit in fits]), rel=1e-4)
    assert tree.varcorr()["site"].iloc[0, 0] == pytest.approx(
        np.mean([fit.varcorr()["site"] for fit in fits]), rel=1e-3
    )
    modes = np.mean([fit.ranef()["estimate"] for fit in fits], axis=0)
    np.testing.assert_allclose(tree.ranef()["estimate"], modes, atol=1e-4)
    np.testing.assert_allclose(
        tree.predict(TRIAL) - tree.predict(TRIAL, random=False), modes[SITE], atol=1e-4
    )


def test_the_leaves_of_a_linear_tree_follow_rubins_rules():
    tree = jt.lmtree("y ~ arm | z + w + f", FRAMES, maxdepth=1)
    fits = [jt.lmer("y ~ arm", frame[tree.predict(frame, type="node") == 2]) for frame in FRAMES]
    columns = ["estimate", "se", "df", "p_value"]
    np.testing.assert_allclose(
        tree.coef_table().loc[2, columns], jt.pool(fits).coef_table()[columns], rtol=1e-5
    )
    assert "pooled over 4 imputations" in str(tree.summary())


def test_a_pooled_tree_prunes_saves_and_plots(tree, tmp_path):
    tree.save(tmp_path / "tree", rows=True)
    loaded = jt.load(tmp_path / "tree")
    assert str(loaded) == str(tree)
    pd.testing.assert_frame_equal(loaded.coef_table(), tree.coef_table())
    expected = jt.pool([jt.lmer("y ~ arm + (1 | site)", frame) for frame in FRAMES]).coef_table()
    np.testing.assert_allclose(loaded.prune(maxdepth=0).coef_table()["se"], expected["se"], rtol=1e-4)
    assert tree.split_statistics(1)["n_left"].max() < ROW_COUNT
    check_layout(tree.plot())
    with pytest.raises(ValueError, match="pooled over imputations"):
        loaded.mixed.bootstrap()


def test_each_dataset_of_a_batch_gets_its_own_tree(tree):
    others = perturb(generate_trial(1, effect=0))
    fits = jt.lmertree(FORMULA, [jt.Batch.from_frames(pair) for pair in zip(others, FRAMES, strict=True)])
    assert fits.table()["n_leaves"].tolist() == [1, 2]
    pd.testing.assert_frame_equal(fits[1].nodes, tree.nodes, rtol=1e-4)
    pd.testing.assert_frame_equal(fits[1].coef_table(), tree.coef_table(), rtol=1e-4)


def test_pooled_tests_hold_their_level_when_much_is_missing():
    rng = np.random.default_rng(0)
    x, z, w, error = rng.normal(size=(4, 400, 200))
    y = np.where(rng.random(x.shape) < 0.4, np.nan, x + error)
    imputations = jt.impute(jt.Batch({"y": y, "x": x, "z": z, "w": w}), m=8, maxit=1, method="norm")
    rates = [
        (jt.lmtree("y ~ x | z + w", data, maxdepth=1).table()["n_leaves"] > 1).mean()
        for data in (imputations, imputations[0])
    ]
    assert rates[0] < 0.075 < rates[1]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (FRAMES[:1], {}, "at least 2 imputations"),
        ([TRIAL, TRIAL[1:]], {}, "imputation 1 has 479 rows"),
        (FRAMES, {"like_r": True}, "like_r=True is not available on imputations"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        jt.lmertree(FORMULA, data, **options)


def test_one_call_confirms_a_treatment_subgroup(tmp_path):
    data = pd.concat([TRIAL, generate_trial(2).assign(site=SITE + 40)], ignore_index=True)
    data = data.assign(z=data["z"].mask(data.index % 5 == 0), name="secret")
    result = jt.discover_confirm(FORMULA, data, m=4, parm="arm")
    assert not set(result.halves.discover["site"]) & set(result.halves.confirm["site"])
    split = result.confirmation.splits.iloc[0]
    assert (
        split["rule"].startswith("z > ") and split["confirmed"] and split["lower"] < 2 < split["upper"] + 0.3
    )
    effect = result.confirmation.nodes.query("term == 'arm'")["estimate"].iloc[0]
    report = result.report()
    assert "linear mixed model tree" in report and f"the effect of arm was {effect:.2f}," in report
    assert result.to_table()["arm (95% CI)"].iloc[0].startswith(f"{effect:.2f} (")
    assert any(words.startswith("held out: n") for words in get_words(check_layout(result.plot("pruned"))))
    result.save(tmp_path / "result", rows=True)
    loaded = jt.load(tmp_path / "result")
    assert loaded.report() == report and "name" not in loaded.halves.confirm


def test_family_chooses_the_generalised_tree():
    data = pd.concat([generate_trial(3, effect=3), generate_trial(4, effect=3)], ignore_index=True)
    result = jt.discover_confirm(
        "y ~ arm | z + w", data.assign(y=data["y"] > 1.5), m=2, family="binomial", maxdepth=1
    )
    assert "family: binomial" in str(result.tree) and result.confirmation.n_confirmed == 1
    assert "2 tested coefficients together, including the intercept" in result.report()
    for kind in ("tree", "contrasts"):
        text = " ".join(" ".join(get_words(check_layout(result.plot(kind)))).split())
        assert "log odds ratio" in text and "including the intercept" in text


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (FORMULA, {"minbucket": 5}, "minbucket=5 needs a formula without bars; use minsize="),
        (FORMULA, {"discovery": "stacked"}, "'stacked' is not one of"),
        (FORMULA, {"cluster": "site", "within": True}, "within=True is for conditional inference trees"),
        (FORMULA, {"family": "ordinal"}, "not available for a tree with family='ordinal'"),
        ("y ~ arm | z", {"method": {"w": "pmm"}}, "column 'w', which is not in the formula or in auxiliary="),
        ("y ~ z", {"parm": "arm"}, "parm='arm' needs a formula with bars"),
    ],
)
def test_options_of_the_other_kind_of_tree_are_named(formula, options, message):
    with pytest.raises(ValueError, match=message):
        jt.discover_confirm(formula, TRIAL, **options)


def test_a_column_without_observed_values_is_named_with_its_half():
    with pytest.raises(ValueError, match="column 'w' is empty; remove it from the formula"):
        jt.discover_confirm("y ~ arm | z", TRIAL.assign(w=np.nan), auxiliary="w")
    data = TRIAL.assign(w=jt.split_holdout(TRIAL).discover["w"])
    with pytest.raises(ValueError, match="column 'w' is empty in the confirmation half"):
        jt.discover_confirm("y ~ arm | z + w", data)
