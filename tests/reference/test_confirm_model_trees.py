"""`confirm` for model-based and GLMM trees, against sandwich formulas and `lmer`, and by simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxtree as jt

ROW_COUNT = 480
SITE = np.arange(ROW_COUNT) // 12


def generate_trial(seed, noise=1.0):
    """The treatment adds 2 where a = 1, and 2 more where also b = 1."""
    rng = np.random.default_rng(seed)
    arm, a, b = rng.integers(2, size=(3, ROW_COUNT))
    y = 2 * arm * a * (1 + b) + noise * (rng.normal(size=40)[SITE] + rng.normal(size=ROW_COUNT))
    return pd.DataFrame({"y": y, "arm": arm, "a": a, "b": b, "site": SITE})


TRAINING = generate_trial(0, noise=0.2)
HELD_OUT = generate_trial(1)


@pytest.fixture(scope="module")
def linear_tree():
    tree = jt.lmtree("y ~ arm | a + b", TRAINING, parm="arm", alpha=1e-4)
    assert tree.rules().tolist() == ["a <= 0", "a > 0 & b <= 0", "a > 0 & b > 0"]
    return tree


@pytest.fixture(scope="module")
def mixed_tree():
    tree = jt.lmertree("y ~ arm | site | a + b", TRAINING, alpha=1e-4)
    assert tree.n_leaves == 3
    return tree


def test_a_linear_tree_gets_the_larger_of_the_sandwich_and_the_model_variance(linear_tree):
    data = HELD_OUT.assign(y=HELD_OUT["y"] * (1 + 2 * HELD_OUT["arm"] * HELD_OUT["a"]))
    x = np.column_stack([np.ones(ROW_COUNT), data["arm"], data["a"], data["arm"] * data["a"]])
    projection = np.linalg.pinv(x)
    residuals = (data["y"] - x @ projection @ data["y"]).to_numpy()
    sizes = data.groupby("a")["y"].transform("size")
    robust = np.sum(projection[3] ** 2 * residuals**2 * sizes / (sizes - 2))
    model = np.sum(projection[3] ** 2) * residuals @ residuals / (ROW_COUNT - 4)
    for like_r, variance in ((False, max(robust, model)), (True, model)):
        split = jt.confirm(linear_tree, data, like_r=like_r).splits.iloc[0]
        assert split["term"] == "arm"
        assert [split["contrast"], split["se"] ** 2] == pytest.approx([projection[3] @ data["y"], variance])


def test_a_mixed_tree_gets_the_estimates_of_lmer_pooled_by_rubins_rules(mixed_tree):
    frames = [HELD_OUT.assign(y=HELD_OUT["y"] + 0.2 * generate_trial(seed)["y"]) for seed in (2, 3, 4)]
    result = jt.confirm(mixed_tree, frames, like_r=True)
    pooled = jt.pool([jt.lmer("y ~ arm * a + (1 | site)", frame) for frame in frames])
    root = result.contrasts.query("node_id == 1")
    assert root["term"].tolist() == ["(Intercept)", "arm"]
    expected = pooled.coef_table().loc[["a", "arm:a"], ["estimate", "se"]]
    np.testing.assert_allclose(root[["contrast", "se"]], expected, rtol=1e-4)
    leaf = mixed_tree.predict(HELD_OUT, type="node").astype(str)
    fits = [jt.lmer("y ~ 0 + leaf + leaf:arm + (1 | site)", frame.assign(leaf=leaf)) for frame in frames]
    effects = result.nodes.query("term == 'arm'")[["estimate", "se"]]
    np.testing.assert_allclose(effects, jt.pool(fits).coef_table().iloc[3:, :2], rtol=1e-4)
    robust = jt.confirm(mixed_tree, frames)
    assert (robust.contrasts["se"] >= result.contrasts["se"] * (1 - 1e-9)).all()
    assert robust.splits["confirmed"].all() and (robust.splits["df"] <= 39).all()
    assert "Cluster-robust by site" in str(robust) and robust.omnibus["df1"][0] == 4


def test_a_logistic_tree_gets_the_log_ratio_of_odds_ratios():
    def make_binary(data):
        return data.assign(y=np.where(data["y"] > 0.5, "ill", "well"))

    tree = jt.glmtree("y ~ arm | a", make_binary(generate_trial(5)), family="binomial")
    data = make_binary(HELD_OUT)
    counts = pd.crosstab([data["a"], data["arm"]], data["y"]).to_numpy()
    reordered = data.assign(y=pd.Categorical(data["y"], ["well", "ill"]))
    split = jt.confirm(tree, reordered).splits.iloc[0]
    assert split["contrast"] == pytest.approx(
        special.logit(counts[:, 1] / counts.sum(1)) @ [1, -1, -1, 1], rel=1e-4
    )
    assert split["se"] == pytest.approx((1 / counts).sum() ** 0.5, rel=0.02)


def test_a_gamma_tree_gets_the_log_ratio_of_means():
    def make_positive(data):
        noise = np.random.default_rng(1).gamma(9, 1 / 9, ROW_COUNT)
        return data.assign(y=10 * (1 + data["a"]) * noise)

    tree = jt.glmtree("y ~ 1 | a", make_positive(TRAINING), family="gamma", link="log", maxdepth=1)
    data = make_positive(HELD_OUT)
    groups = data.groupby("a")["y"]
    expected = [np.log(groups.mean()).diff().iloc[1], np.hypot(*groups.sem() / groups.mean())]
    split = jt.confirm(tree, data).splits.iloc[0]
    assert [split["contrast"], split["se"]] == pytest.approx(expected, rel=0.05)
    with pytest.raises(ValueError, match="family='gaussian' and link='log'"):
        jt.confirm(jt.glmtree("y ~ 1 | a", data, link="log", maxdepth=1), data)


def test_site_level_subgroups_with_varying_treatment_effects_hold_their_level(mixed_tree):
    rng = np.random.default_rng(0)
    shape = (300, ROW_COUNT)
    intercepts, slopes = rng.normal(size=(2, shape[0], 40))[..., SITE]
    arm = rng.integers(2, size=shape)
    columns = {
        "y": intercepts + 1.5 * slopes * arm + rng.normal(size=shape),
        "arm": arm,
        "a": SITE % 2,
        "b": 0,
        "site": SITE,
    }
    batch = jt.Batch({name: np.broadcast_to(values, shape) for name, values in columns.items()})
    stump = mixed_tree.prune(maxdepth=1)
    rates = [jt.confirm(stump, batch, like_r=like_r).splits["confirmed"].mean() for like_r in (False, True)]
    assert rates[0] < 0.08 < 0.15 < rates[1]


def test_pruning_refits_the_mixed_models_of_a_batch(tmp_path):
    fits = jt.lmertree("y ~ arm | site | a + b", jt.Batch.from_frames([TRAINING] * 2), alpha=1e-4)
    without_b = HELD_OUT.assign(b=generate_trial(9)["b"])
    result = jt.confirm(fits, jt.Batch.from_frames([HELD_OUT, without_b]))
    pruned = jt.prune_unconfirmed(fits, result)
    assert pruned.table()["n_leaves"].tolist() == [3, 2]
    alone = jt.confirm(fits[1], without_b)
    pd.testing.assert_frame_equal(result[1].splits, alone.splits, rtol=1e-5)
    pd.testing.assert_frame_equal(pruned[1].coef(), jt.prune_unconfirmed(fits[1], alone).coef(), rtol=1e-5)
    alone.save(tmp_path / "confirmation")
    assert str(jt.load(tmp_path / "confirmation")) == str(alone)


def test_small_nodes_and_inestimable_terms_are_reported(linear_tree):
    one_side = jt.confirm(linear_tree, HELD_OUT.assign(b=0))
    assert one_side.splits["note"].tolist() == ["", "fewer than 5 rows on a side"]
    assert one_side.nodes["tested"].tolist() == [True] * 4 + [False] * 2
    one_arm = jt.confirm(linear_tree, HELD_OUT.assign(arm=HELD_OUT["arm"] * (1 - HELD_OUT["b"])))
    assert one_arm.splits["note"].tolist() == ["", "the tested coefficients cannot be estimated"]
    assert jt.confirm(linear_tree.prune(maxdepth=0), HELD_OUT).omnibus["note"][0] == "no split"


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (HELD_OUT, {"fixed": "site"}, "fixed='site' is for conditional inference trees"),
        (HELD_OUT.drop(columns="arm"), {}, "no column 'arm'"),
        (
            HELD_OUT.assign(site=HELD_OUT["site"].mask(SITE == 0)),
            {"cluster": "site"},
            "'site' has missing values",
        ),
        (HELD_OUT.assign(y=np.inf), {}, "in the confirmation data.*'y'"),
    ],
)
def test_bad_input_is_named(linear_tree, data, options, message):
    with pytest.raises(ValueError, match=message):
        jt.confirm(linear_tree, data, **options)


def test_held_out_coefficients_keep_the_centres_and_knots_of_their_tree():
    x = np.random.default_rng(0).normal(size=ROW_COUNT)
    training = [TRAINING.assign(x=x), TRAINING.assign(x=5 + 3 * x)]
    held_out = HELD_OUT.assign(x=10 * x, y=HELD_OUT["y"] + x)
    slope, intercept = np.polyfit(*held_out.query("a == 0")[["x", "y"]].to_numpy().T, 1)
    fits = jt.lmtree("y ~ scale(x) | a", jt.Batch.from_frames(training))
    batch = jt.confirm(fits, jt.Batch.from_frames([held_out] * 2))
    for dataset, frame in enumerate(training):
        expected = [intercept + slope * frame["x"].mean(), slope * frame["x"].std()]
        for result in (batch[dataset], jt.confirm(fits[dataset], [held_out] * 2)):
            np.testing.assert_allclose(result.nodes["estimate"][:2], expected, rtol=1e-5)


@pytest.mark.parametrize("absent_level", ["p", "r"])
def test_a_covariate_level_that_the_held_out_rows_lack_leaves_the_treatment_test_valid(absent_level):
    grade = np.array(list("pqr"))[np.arange(ROW_COUNT) % 3]
    tree = jt.lmtree("y ~ arm + grade | a", TRAINING.assign(grade=grade), parm="arm")
    data = HELD_OUT.assign(grade=grade)[grade != absent_level]
    result = jt.confirm(tree, data, like_r=True)
    expected = jt.lmer("y ~ (arm + grade) * a", data).coef_table().loc["arm:a", ["estimate", "se"]]
    np.testing.assert_allclose(result.splits.loc[0, ["contrast", "se"]].astype(float), expected, rtol=1e-5)
    estimable_terms = result.nodes.dropna(subset="estimate").query("node_id == 2")["term"].tolist()
    assert estimable_terms == (["arm"] if absent_level == "p" else ["(Intercept)", "arm", "gradeq"])
    new_level = data.assign(grade=data["grade"].mask(data.index < 3, "s"))
    with pytest.warns(UserWarning, match="not seen|omit 2 confirmation rows"):
        assert jt.confirm(tree, new_level).splits["n"][0] == len(data) - 2


def test_the_main_effect_of_a_regressor_does_not_confirm_a_split_on_it():
    with pytest.warns(UserWarning, match="aliased"):
        tree = jt.lmtree("y ~ arm + a | a", TRAINING)
    result = jt.confirm(tree, HELD_OUT.assign(y=generate_trial(2)["y"] + 5 * HELD_OUT["a"]))
    assert result.contrasts["contrast"].notna().tolist() == [False, True, False]
    assert result.n_confirmed == 0
