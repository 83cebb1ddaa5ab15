"""Holding out, confirming, pruning and reporting, as a user meets them."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit

import jaxtree as jt
from jaxtree.conditional.options import CTreeOptions
from jaxtree.conditional.pooled import fit_pooled
from jaxtree.confirmation import confirm as confirm_module

FORMULA = "y ~ x1 + x2 + x3"


def generate_study(seed, n=600, has_missing=True):
    rng = np.random.default_rng(seed)
    x1, x2, x3 = rng.normal(size=(3, n))
    y = rng.normal(size=n) + 1.2 * (x1 > 0) + 0.9 * (x1 > 0) * (x2 > 0.5)
    if has_missing:
        x1[rng.random(n) < 0.15] = x2[rng.random(n) < 0.1] = np.nan
    return pd.DataFrame({"y": y, "x1": x1, "x2": x2, "x3": x3, "site": np.arange(n) % 50})


DATA = generate_study(0)
FRESH = generate_study(1, has_missing=False)


@pytest.fixture(scope="module")
def result():
    return jt.discover_confirm(FORMULA, DATA, m=10, discovery_alpha=0.3)


@pytest.fixture(scope="module")
def tree():
    """Splits at x1 > 0, and on the right again at x2 > 0."""
    x1, x2 = np.repeat([[0.0, 0, 1, 1], [0, 1, 0, 1]], 20, axis=1)
    return jt.ctree(FORMULA, pd.DataFrame({"y": x1 * (2 + x2), "x1": x1, "x2": x2, "x3": 0.0}))


def assert_same_confirmation(actual, expected, rtol=1e-7):
    for name in ("omnibus", "splits", "nodes"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name), rtol=rtol, atol=1e-12)


def test_the_halves_partition_the_rows_as_they_are():
    data = DATA.assign(site=DATA["site"].astype("Int16")).set_axis(DATA.index[::-1] * 2)
    discover, confirm = jt.split_holdout(data, 0.3, seed=4)
    assert len(discover) == 180 and discover.index.is_monotonic_decreasing
    pd.testing.assert_frame_equal(pd.concat([discover, confirm]).loc[data.index], data)
    assert not discover.equals(jt.split_holdout(data, 0.3, seed=5).discover)
    assert (
        jt.split_holdout(pl.from_pandas(data), 0.3, seed=4).discover["y"].to_list() == discover["y"].tolist()
    )


def test_strata_and_clusters_are_respected():
    data = DATA.assign(arm=np.where(DATA["site"] < 10, "a", "b"), high=DATA["y"] > 2, triple=DATA.index // 3)
    discover = jt.split_holdout(data, strata="high").discover
    assert (abs(discover["high"].value_counts() - data["high"].value_counts() / 2) <= 0.5).all()
    discover, confirm = jt.split_holdout(data, cluster="site", strata="arm")
    assert not set(discover["site"]) & set(confirm["site"])
    assert discover.groupby("arm")["site"].nunique().tolist() == [5, 20]
    renamed = data.assign(site="s" + (99 - data["site"]).astype(str))
    assert jt.split_holdout(renamed, cluster="site", strata="arm").discover.index.equals(discover.index)
    discover = jt.split_holdout(data, cluster="triple", within=True).discover
    assert len(discover) == 300 and set(discover["triple"].value_counts()) == {1, 2}
    with pytest.raises(ValueError, match="strata='high' varies within the clusters of 'site'"):
        jt.split_holdout(data, cluster="site", strata="high")


def test_the_true_subgroups_are_confirmed_and_the_others_pruned(result):
    assert result.tree.n_leaves > 3
    splits = result.pruned.nodes.query("~is_leaf")
    assert splits["variable"].tolist() == ["x1", "x2"]
    np.testing.assert_allclose(splits["cut"], [0, 0.5], atol=0.3)
    assert result.confirmation.n_confirmed == 2
    assert result.confirmation.nodes["n"].sum() == pytest.approx(300)
    assert "splits confirmed: 2 of" in str(result) and "PRUNED" in result._repr_html_()


def test_the_confirmation_half_changes_nothing_in_the_discovery_half(result):
    changed = DATA.copy()
    held_out = result.halves.confirm.index
    changed.loc[held_out, "y"] = np.random.default_rng(0).normal(100, 10, len(held_out))
    changed.loc[held_out[:20], "y"] = np.nan
    other = jt.discover_confirm(FORMULA, changed, m=10, discovery_alpha=0.3)
    for actual_half, expected_half in zip(
        result.imputations.discover, other.imputations.discover, strict=True
    ):
        pd.testing.assert_frame_equal(actual_half, expected_half, check_exact=True)
    pd.testing.assert_frame_equal(result.tree.nodes, other.tree.nodes, check_exact=True)
    assert other.confirmation.n_confirmed == 0 and other.pruned.n_leaves == 1
    assert other.report().endswith("so no subgroup is supported.")


def fit_pooled_by_site(formula, imputations):
    return fit_pooled(formula, imputations, CTreeOptions(), None, cluster="site")


@pytest.mark.parametrize(
    ("discovery", "fitter"), [("stacked", jt.ctree_stacked), ("pooled", fit_pooled_by_site)]
)
def test_the_workflow_is_its_steps(discovery, fitter):
    actual = jt.discover_confirm("y ~ .", DATA, m=10, cluster="site", discovery=discovery, seed=7)
    discover, confirm = jt.split_holdout(DATA, cluster="site", seed=7)
    tree = fitter(FORMULA, jt.impute(discover, 10, cluster="site", seed=7))
    assert str(actual.tree) == str(tree)
    expected = jt.confirm(tree, jt.impute(confirm, 10, cluster="site", seed=8), cluster="site")
    assert_same_confirmation(actual.confirmation, expected)
    assert "keeping each of 50 clusters (site) whole" in actual.report()
    assert ("Stack/M" in actual.report()) == (discovery == "stacked")


def test_the_report_gives_the_actual_numbers(result):
    report = result.report()
    first = result.confirmation.splits.iloc[0]
    omnibus = result.confirmation.omnibus.iloc[0]
    for expected in (
        "The 600 observations",
        f"x1 ({DATA['x1'].isna().mean():.1%})",
        "10 times, by chained equations with 5 iterations",
        "(regression with local residual draws for x1 and x2)",
        "alpha = 0.3",
        f"{result.tree.splits_kept} splits ({result.tree.splits_grown} before",
        f"{omnibus['df2']:.1f}) = {omnibus['F']:.2f}",
        f"difference in means {first['contrast']:.2f}, 95% CI {first['lower']:.2f} to {first['upper']:.2f}",
        "the pruned tree has 3 leaves",
    ):
        assert expected in report


def test_the_report_and_the_table_use_words_and_labels(result):
    report = result.report(labels={"x1": "dose", "y": "pain"})
    assert "by whether dose is above" in report and "for pain" in report and "x1" not in report
    table = result.to_table(labels={"y": "pain"})
    assert table.index.equals(result.pruned.nodes.query("is_leaf").index)
    held_out = jt.confirm(result.pruned, result.imputations.confirm).nodes
    assert table["Rows"].to_numpy() == pytest.approx(held_out["n"], abs=0.05)
    expected = [f"{row.estimate:.2f} ({row.lower:.2f} to {row.upper:.2f})" for row in held_out.itertuples()]
    assert table["Mean pain (95% CI)"].tolist() == expected
    with pytest.raises(ValueError, match="exponentiate=True needs"):
        result.to_table(exponentiate=True)


def test_results_survive_pickling(result):
    copy = pickle.loads(pickle.dumps(result))
    assert copy.report() == result.report()
    assert copy.imputations.confirm[3].equals(result.imputations.confirm[3])
    native = jt.impute(pl.from_pandas(result.halves.confirm), m=2, exclude="site")
    assert pickle.loads(pickle.dumps(native))[1].equals(native[1])


def test_a_recorded_cut_is_printed_in_full():
    data = pd.DataFrame({"cost": np.repeat([12345.25, 12346.5], 20), "y": np.arange(40.0)})
    assert "cost > 12345.25" in str(jt.confirm(jt.ctree("y ~ cost", data), data))


def test_a_tree_with_no_split_is_a_normal_result():
    actual = jt.discover_confirm(FORMULA, DATA, m=10, maxdepth=0)
    assert actual.confirmation.splits.empty and actual.confirmation.omnibus["note"][0] == "no split"
    assert actual.confirmation.nodes["estimate"][0] == pytest.approx(actual.halves.confirm["y"].mean())
    assert actual.pruned.n_leaves == 1 and "nothing to confirm" in str(actual)
    assert actual.to_table()["Subgroup"].tolist() == ["all rows"]
    assert actual.report().endswith("had no split, so there were no subgroups to confirm.")


def test_a_within_cluster_design_finds_only_what_holds_within_clusters():
    site = DATA["site"] % 6
    data = DATA.assign(site=site, y=DATA["y"] + site, x3=site + 0.0)
    actual = jt.discover_confirm("y ~ .", data, m=10, cluster="site", within=True)
    assert actual.halves.discover["site"].value_counts().between(48, 54).all()
    assert "x3" not in set(actual.pruned.nodes["variable"])
    first = actual.confirmation.splits.iloc[0]
    assert first[["verdict", "clusters_agreeing"]].tolist() == ["confirmed within clusters", 6]
    assert "was confirmed within clusters" in actual.report() and "in 6 of 6 clusters" in actual.report()


def test_a_difference_between_clusters_is_named_as_one(tree):
    rng = np.random.default_rng(0)
    shift = np.linspace(-1.5, 1.5, 12)[FRESH.index % 12]
    data = FRESH.assign(site=FRESH.index % 12, x1=FRESH["x1"] + shift, y=2 * shift + rng.normal(size=600))
    actual = jt.confirm(tree, data, cluster="site", within=True)
    assert actual.splits["verdict"].tolist() == ["between-cluster difference", "not confirmed"]
    assert jt.prune_unconfirmed(tree, actual).n_leaves == 1


def test_a_split_stays_if_one_below_it_is_confirmed(tree):
    data = FRESH.assign(y=FRESH["x3"] + (FRESH["x1"] > 0) * np.sign(FRESH["x2"]))
    actual = jt.confirm(tree, data)
    assert actual.splits["confirmed"].tolist() == [False, True]
    assert jt.prune_unconfirmed(tree, actual).n_leaves == 3
    with pytest.raises(ValueError, match="of another tree"):
        jt.prune_unconfirmed(tree.prune(3), actual)


def test_small_and_empty_leaves_are_reported_but_not_tested(tree):
    last = FRESH.index[(FRESH["x1"] > 0) & (FRESH["x2"] > 0)]
    for left in (4, 0):
        thinned = FRESH.assign(x2=FRESH["x2"].mask(FRESH.index.isin(last[left:]), -1))
        actual = jt.confirm(tree, [FRESH, thinned])
        assert (
            actual.nodes["tested"].tolist() == [True, True, False] and actual.nodes["estimate"].notna().all()
        )
        assert actual.omnibus.loc[0, ["df1", "leaves"]].tolist() == [1, 2]
        assert actual.splits["note"].tolist() == ["", "fewer than 5 rows on a side"]
        assert actual.splits["p_adj"][0] == actual.splits["p"][0]


@pytest.mark.parametrize("options", [{}, {"cluster": "site"}, {"fixed": "site"}], ids=str)
@pytest.mark.parametrize(("outcome_type", "levels"), [("binary", 2), ("ordinal", 3), ("nominal", 3)])
def test_separation_gives_a_finite_flagged_result(tree, outcome_type, levels, options):
    y = np.where(FRESH["x1"] > 0, np.random.default_rng(0).integers(levels, size=600), 0)
    actual = jt.confirm(tree, [FRESH.assign(y=y)] * 2, outcome_type=outcome_type, **options)
    assert actual.splits["separated"].tolist() == [True, False] and actual.omnibus["separated"][0]
    first = actual.splits.iloc[0]
    assert 3 < first["contrast"] < 12 and 0.9 < first["se"] < 2 and first["confirmed"]
    assert np.isfinite(actual.nodes[["estimate", "lower", "upper"]]).all(axis=None)
    assert (actual.nodes["upper"] > actual.nodes["lower"]).all() and "separation" in str(actual)


def test_smoothing_does_not_invent_a_difference(tree):
    """No event in 5 rows, against 1 in 595."""
    data = FRESH.assign(x1=4.5 - FRESH.index, y=FRESH.index == 100)
    first = jt.confirm(tree, data, outcome_type="binary").splits.iloc[0]
    assert first["separated"] and first["p"] > 0.5


def test_constant_and_perfectly_fitted_outcomes(tree):
    actual = jt.confirm(tree, FRESH.assign(y=0.1 + 0.7 * (FRESH["x1"] > 0))).splits
    assert actual["note"].tolist() == ["no residual variance", "the outcome is constant"]
    assert actual["contrast"].tolist() == pytest.approx([0.7, 0]) and actual["confirmed"].tolist() == [
        True,
        False,
    ]


def test_a_side_in_one_cluster_is_not_tested(tree):
    data = FRESH.assign(x2=np.where(FRESH["site"] == 0, 1, -1))
    actual = jt.confirm(tree, data, cluster="site", min_node=2, small_sample=False)
    assert actual.splits["note"].tolist() == ["", "too few clusters"] and actual.omnibus["leaves"][0] == 2


def test_units_order_and_dtypes_change_no_test(tree):
    expected = jt.confirm(tree, FRESH, cluster="site")
    other = FRESH.sample(frac=1, random_state=0).assign(site=lambda d: "s" + d["site"].astype(str))
    assert_same_confirmation(jt.confirm(tree, pl.from_pandas(other), cluster="site"), expected)
    for scale, shift in ((1e-170, 0), (1, 1e9)):
        actual = jt.confirm(tree, FRESH.assign(y=FRESH["y"] * scale + shift), cluster="site")
        np.testing.assert_allclose(actual.splits["se"] / scale, expected.splits["se"], rtol=1e-6)
        np.testing.assert_allclose(actual.splits["p"], expected.splits["p"], rtol=1e-4)
    incomplete = FRESH.assign(y=FRESH["y"].mask(FRESH.index % 7 == 0))
    with pytest.warns(UserWarning, match="missing values in 'y'"):
        assert_same_confirmation(jt.confirm(tree, incomplete), jt.confirm(tree, incomplete.dropna()))


def test_a_categorical_outcome_keeps_the_levels_of_the_tree():
    sick = np.where(FRESH["y"] > 0.5, "sick", "well")
    data = FRESH.assign(y=pd.Categorical(sick, ["well", "sick"]))
    tree = jt.ctree(FORMULA, data, maxdepth=1)
    assert_same_confirmation(jt.confirm(tree, data.assign(y=sick)), jt.confirm(tree, data))
    risks = jt.confirm(tree, data, outcome_type={"y": "numeric"})
    assert risks.splits["contrast"][0] == pytest.approx(
        np.diff(tree.predict(data, "prob")["sick"].agg(["min", "max"]))[0]
    )


@pytest.mark.parametrize("options", [{}, {"cluster": "site"}, {"cluster": "site", "within": True}], ids=str)
def test_each_dataset_of_a_batch_gets_its_own_result(options):
    frames = [generate_study(seed, n) for seed, n in enumerate((600, 1, 570, 550, 580))]
    frames[2]["site"] %= 43
    frames[3]["x2"] = np.nan
    with jt.settings(memory_budget=3e6):
        actual = jt.discover_confirm(FORMULA, jt.Batch.from_frames(frames), m=2, **options)
    table = actual.table()
    assert "too few" in table["status"][1] and "'x2'" in table["status"][3]
    assert set(actual.confirmation.splits["dataset"]) == {0, 2, 4} and "2 failed" in str(actual)
    for i in (0, 2, 4):
        alone = jt.discover_confirm(FORMULA, frames[i], m=2, **options)
        assert_same_confirmation(actual[i].confirmation, alone.confirmation)
        assert (str(actual[i]), actual[i].report()) == (str(alone), alone.report())
        assert table.loc[i, ["n_confirmed", "n_leaves"]].tolist() == [
            alone.confirmation.n_confirmed,
            alone.pruned.n_leaves,
        ]
    with pytest.raises(ValueError, match="dataset 3 could not be fitted"):
        actual[3]


def test_one_bad_dataset_gets_a_status(tree, monkeypatch):
    frames = [FRESH.assign(y=np.inf), FRESH, FRESH.assign(y=np.nan), FRESH[:0], FRESH.assign(site=np.nan)]
    monkeypatch.setattr(confirm_module, "MAX_TABLE", 2000)
    actual = jt.confirm(tree, jt.Batch.from_frames([*frames, FRESH.assign(site=FRESH.index)]), cluster="site")
    expected = ["infinite", "ok", "missing in every row", "no rows", "'site' has missing", "over the limit"]
    assert all(part in status for part, status in zip(expected, actual.table()["status"], strict=True))
    assert_same_confirmation(actual[1], jt.confirm(tree, FRESH, cluster="site"))


def test_error_rates_under_the_null():
    rng = np.random.default_rng(0)
    shape = (400, 120)
    y, x1, x2, x3 = rng.normal(size=(4, *shape))
    x1[rng.random(shape) < expit(x3 - 1)] = x2[rng.random(shape) < expit(y - 1)] = np.nan
    actual = jt.discover_confirm(
        FORMULA, jt.Batch({"y": y, "x1": x1, "x2": x2, "x3": x3}), m=5, discovery_alpha=0.9
    )
    table = actual.table()
    assert (table["n_tested"] > 0).mean() > 0.8
    assert 0.01 < (table["n_confirmed"] > 0).mean() < 0.07
    assert 0.01 < (jt.ctree(FORMULA, actual.imputations.discover).table()["n_leaves"] > 1).mean() < 0.07


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (FRESH, {"cluster": "sight"}, "no column 'sight'"),
        (FRESH, {"cluster": FRESH["site"]}, "cluster= names a column"),
        (FRESH, {"within": True}, "within=True needs cluster="),
        (FRESH, {"adjust": "sidak"}, "adjust='sidak' is not one of"),
        (FRESH, {"min_node": 0}, "min_node=0 must be"),
        (FRESH, {"outcome_type": "binary"}, "'y', which has 600 distinct values"),
        (FRESH, {"outcome_type": "ordinal"}, "600 levels; the limit is 50"),
        (FRESH, {"outcome_type": {"z": "binary"}}, "no column 'z'"),
        (FRESH, {"outcome_type": ["auto", "auto"]}, "one entry for each"),
        (FRESH.drop(columns="y"), {}, "no column 'y'"),
        (FRESH.assign(**{".imp": FRESH.index % 2}), {}, "these are stacked imputations"),
    ],
)
def test_confirm_names_bad_input(tree, data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jt.confirm(tree, data, **options)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([DATA, DATA], {}, "not its imputations"),
        (DATA, {"prop": 1}, "leaves one half empty"),
        (DATA, {"strata": "y"}, "strata='y' has too many values"),
        (DATA, {"m": 1}, "m=1 must be"),
        (DATA, {"discovery": "forest"}, "discovery='forest' is not one of"),
        (DATA, {"cluster": "x3"}, "'x3' is the cluster"),
        (DATA, {"auxiliary": ["age"]}, "no column 'age'"),
        (DATA.assign(site=1), {"cluster": "site"}, "too few clusters"),
        (DATA.assign(x2=np.nan), {}, "'x2' is empty; remove it"),
        (DATA.assign(x2=np.inf), {}, "(?s)'x2'.*the discovery half"),
    ],
)
def test_the_workflow_names_bad_input(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jt.discover_confirm(FORMULA, data, **options)


def test_several_outcomes_of_every_type_in_a_within_cluster_design():
    grades = pd.cut(FRESH["y"], [-np.inf, 0, 1, np.inf], labels=["low", "middle", "high"])
    data = FRESH.assign(site=FRESH["site"] % 5, sick=FRESH["y"] > 1, grade=grades, kind=grades.astype(str))
    actual = jt.discover_confirm(
        "sick + grade + kind ~ x1 + x2 + x3",
        data,
        m=2,
        cluster="site",
        within=True,
        discovery="pooled",
        maxdepth=1,
    )
    splits = actual.confirmation.splits
    assert splits["rule"].str.startswith("x1 > ").all() and (splits["clusters_agreeing"] == 5).all()
    assert splits["level"].dropna().tolist() == ["True vs False", "low vs high"]
    assert splits["p_adj"].min() == pytest.approx(3 * splits["p"].min())
    assert "logistic regression for sick, proportional-odds regression for grade and multi" in actual.report()
    assert "No value was missing" in actual.report()


def test_the_report_names_only_what_the_imputation_used():
    with pytest.warns(UserWarning, match="missing values in 'x1'"):
        report = jt.discover_confirm(FORMULA, DATA, m=2, method={"x1": "none"}, maxdepth=1).report()
    assert "models drew on y and x3." in report and "values of x1 were not imputed" in report


def test_doubtful_designs_get_a_warning(tree):
    with pytest.warns(UserWarning, match="missing values in 'y', 'x1', 'x2'"):
        jt.confirm(tree, DATA.assign(y=DATA["y"].shift()))
    with pytest.warns(UserWarning, match="give cluster='site'"):
        jt.confirm(tree, jt.impute(FRESH, m=2, cluster="site"))
    with pytest.warns(UserWarning, match="under 10 rows on average"):
        jt.confirm(
            tree, FRESH.assign(y=FRESH["y"] > 0, site=FRESH.index // 4), fixed="site", outcome_type="binary"
        )
    with pytest.warns(UserWarning, match="only 19 clusters"):
        jt.confirm(tree, FRESH.assign(site=FRESH.index % 19), cluster="site")


def test_an_outcome_with_too_many_levels_is_rejected_before_any_imputing(monkeypatch):
    monkeypatch.delattr("jaxtree.confirmation.workflow.impute")
    with pytest.raises(ValueError, match="51 levels; the limit is 50"):
        jt.discover_confirm("y ~ .", FRESH.assign(y=pd.Categorical(FRESH.index % 51)))


def test_a_cluster_level_column_is_imputed_per_cluster():
    beds = (DATA["site"] ** 2).mask(DATA["site"] % 5 == 0)
    result = jt.discover_confirm("y ~ x1 + x2 + beds", DATA.assign(beds=beds), m=2, cluster="site")
    for imputations in result.imputations:
        assert (imputations[0].groupby("site")["beds"].nunique() == 1).all()
