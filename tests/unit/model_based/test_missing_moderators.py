"""Rows that lack a split's variable: they stay at its node, unless `mia` or surrogates route them."""

import sqlite3

import numpy as np
import pandas as pd
import pytest
from plot_support import get_points
from scipy import stats

import jaxtree as jt
from jaxtree.plotting.results.node_models import create_partial_fits

ROW_COUNT = 600
FORMULA = "y ~ arm | severity + proxy + stage"
MIXED_FORMULA = "y ~ arm | age + (1 | site) | severity + proxy + stage"


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    severity, noise, error, age = rng.normal(size=(4, ROW_COUNT))
    site = np.arange(ROW_COUNT) // 20
    arm = rng.integers(2, size=ROW_COUNT)
    proxy = -severity + noise
    return pd.DataFrame(
        {
            "y": 3 * arm * (severity > 0.25) + rng.normal(0, 0.5, 30)[site] + error,
            "arm": arm,
            "age": 50 + age,
            "site": site,
            "severity": np.where(rng.random(ROW_COUNT) < 0.3, np.nan, severity),
            "proxy": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, proxy),
            "stage": np.array(list("bca"))[np.digitize(severity + 2 * rng.normal(size=ROW_COUNT), [-1, 1])],
        }
    )


def fit_line(frame):
    return np.polyfit(frame["arm"], frame["y"], 1)[::-1]


def compute_loglik(frame, fitted_on):
    intercept, slope = fit_line(fitted_on)
    sd = (fitted_on["y"] - intercept - slope * fitted_on["arm"]).std(ddof=0)
    return stats.norm.logpdf(frame["y"], intercept + slope * frame["arm"], sd).sum()


def assert_best_statistic_is_the_split(tree, missing_left):
    table = tree.split_statistics()
    best = table.loc[table["statistic"].idxmax()]
    nodes = tree.nodes
    np.testing.assert_equal(best["cut"], nodes["cut"][1])
    assert best["left_levels"] == nodes["left_levels"][1]
    assert (best["missing_left"], best["n_left"]) == (missing_left, nodes["n"][2])


def test_rows_stay_at_the_node_and_are_predicted_by_its_model(frame):
    tree = jt.lmtree(FORMULA, frame, maxdepth=1)
    cut = tree.nodes["cut"][1]
    staying = frame[frame["severity"].isna()]
    leaves = [frame[frame["severity"] <= cut], frame[frame["severity"] > cut]]
    assert tree.nodes["n"].tolist() == [ROW_COUNT, *map(len, leaves)]
    np.testing.assert_allclose(tree.coef([1, 2, 3]), [fit_line(rows) for rows in (frame, *leaves)])
    assert (tree.predict(frame, type="node") == 1).equals(frame["severity"].isna().rename("node"))
    np.testing.assert_allclose(tree.predict(staying), np.polyval(fit_line(frame)[::-1], staying["arm"]))
    expected = compute_loglik(staying, frame) + sum(compute_loglik(rows, rows) for rows in leaves)
    assert tree.loglik == pytest.approx(expected)


def test_new_rows_stay_although_no_training_row_did(frame):
    tree = jt.lmtree(FORMULA, frame.dropna(), maxdepth=1)
    assert (tree.predict(frame, type="node") == 1).equals(frame["severity"].isna().rename("node"))


def test_pruning_compares_the_same_rows(frame):
    frame["y"] = np.random.default_rng(1).normal(size=ROW_COUNT)
    tree = jt.lmtree("y ~ arm | severity + proxy", frame, alpha=1, maxdepth=1)
    assert tree.n_leaves == 2
    assert tree.prune("bic").n_leaves == 1


def test_pruning_ignores_how_the_missing_rows_differ_in_a_nonlinear_model(frame):
    frame["y"] = np.random.default_rng(1).poisson(np.where(frame["severity"].isna(), 20, 1))
    tree = jt.glmtree("y ~ arm | severity", frame, family="poisson", alpha=1, maxdepth=1)

    def compute_poisson_loglik(rows):
        return stats.poisson.logpmf(rows["y"], rows.groupby("arm")["y"].transform("mean")).sum()

    observed = frame.dropna(subset="severity")
    leaves = observed.groupby(tree.predict(observed, type="node"))
    expected = 2 * (
        sum(compute_poisson_loglik(rows) for _, rows in leaves) - compute_poisson_loglik(observed)
    )
    assert tree._nodes.node_statistics["gain"][0] == pytest.approx(expected, rel=1e-5)
    assert (tree.n_leaves, tree.prune("bic").n_leaves) == (2, 1)


def test_a_glmm_tree_fits_its_leaves_without_those_rows(frame):
    tree = jt.lmertree(MIXED_FORMULA, frame, maxdepth=1)
    is_missing = frame["severity"].isna()
    placed = frame[~is_missing].assign(
        leaf=lambda rows: (rows["severity"] > tree.nodes["cut"][1]).astype(str)
    )
    expected = jt.lmer("y ~ 0 + leaf + leaf:arm + age + (1 | site)", placed).coef().filter(like="arm")
    np.testing.assert_allclose(tree.coef()["arm"], expected, atol=1e-4)
    root = jt.lmer("y ~ arm + age + (1 | site)", frame)
    staying = frame[is_missing]
    np.testing.assert_allclose(
        tree.predict(staying, random=False), root.predict(staying, random=False), atol=1e-4
    )


def test_a_glmm_tree_predicts_all_training_rows_but_counts_the_fitted_ones_in_bic(frame):
    frame.loc[0, "y"] = np.nan
    tree = jt.lmertree(MIXED_FORMULA, frame, maxdepth=1)
    pd.testing.assert_series_equal(tree.predict(), tree.predict(frame[1:]))
    row_count = len(frame.dropna(subset=["y", "severity"]))
    assert tree.bic == pytest.approx(tree.mixed.bic + np.log(row_count))
    assert f"covers the {row_count} rows" in tree.summary()


def test_the_mixed_model_has_no_prediction_for_rows_that_stay(frame):
    tree = jt.lmertree(MIXED_FORMULA, frame, maxdepth=1)
    is_missing = frame["severity"].isna()
    pd.testing.assert_series_equal(tree.mixed.predict(frame), tree.predict(frame).mask(is_missing))
    for table in (tree.mixed.predict(frame, interval="confidence"), tree.mixed.model_matrix(frame)):
        assert table[is_missing].isna().all(axis=None)
        assert table[~is_missing].notna().all(axis=None)


def test_split_statistics_of_a_cluster_variable_are_those_of_the_search(frame):
    site_values = np.random.default_rng(1).normal(size=30)[frame["site"]]
    frame["y"] = 3 * (site_values > 0) + np.random.default_rng(2).normal(size=ROW_COUNT)
    frame["severity"] = np.where(frame["site"] % 4, site_values, np.nan)
    tree = jt.lmertree(MIXED_FORMULA, frame, maxdepth=1)
    expected = tree._nodes.node_statistics["gain"][0]
    assert tree.split_statistics()["statistic"].max() == pytest.approx(expected, rel=1e-4)


def test_the_observed_plot_shows_every_row_with_its_prediction(frame):
    tree = jt.lmtree(FORMULA, frame, maxdepth=1)
    predicted, observed = get_points(tree.plot("observed").axes[0], "points")
    np.testing.assert_allclose(np.sort(observed), np.sort(frame["y"]))
    np.testing.assert_allclose(np.sort(predicted), np.sort(tree.predict(frame)))


def test_panels_of_inner_nodes_use_the_global_effects_of_that_node(frame):
    tree = jt.lmertree(MIXED_FORMULA, frame, maxdepth=1)
    fits = create_partial_fits(tree, np.array([0]))
    expected = tree.predict(frame[frame["severity"].isna()], random=False)
    np.testing.assert_allclose(fits.fitted[fits.leaf == 0], expected)


@pytest.mark.parametrize("is_right", [False, True])
def test_mia_sends_missing_rows_to_the_side_that_they_resemble(frame, is_right):
    is_missing = frame["severity"].isna()
    frame.loc[is_missing, "y"] = 3 * is_right * frame["arm"] + np.random.default_rng(1).normal(size=ROW_COUNT)
    tree = jt.lmtree(FORMULA, frame, mia=True, maxdepth=1)
    assert set(tree.predict(frame[is_missing], type="node")) == {2 + is_right}
    assert tree.nodes["n"][[2, 3]].sum() == ROW_COUNT
    assert_best_statistic_is_the_split(tree, missing_left=not is_right)


@pytest.mark.parametrize("variable", ["severity", "stage"])
def test_mia_can_set_missing_rows_apart(frame, variable):
    is_missing = frame["severity"].isna()
    frame = frame.assign(y=frame["y"] + 20 * is_missing, stage=frame["stage"].mask(is_missing))
    frame = frame.assign(
        proxy=np.where(is_missing, np.nan, 0), severity=frame["severity"] * (variable == "severity")
    )
    tree = jt.lmtree(FORMULA, frame, mia=True, maxdepth=1, alpha=1)
    assert tree.nodes["variable"][1] == variable
    assert (tree.predict(frame, type="node") == 3).equals(is_missing.rename("node"))
    assert_best_statistic_is_the_split(tree, missing_left=False)


def test_surrogates_maximise_agreement(frame):
    tree = jt.lmtree(FORMULA, frame, maxsurrogate=2, maxdepth=1)
    surrogates = tree.surrogates().loc[1]
    assert surrogates["variable"].tolist() == ["proxy", "stage"]
    assert surrogates["reversed"].tolist() == [True, False]
    both = frame.dropna()
    is_left = both["severity"] <= tree.nodes["cut"][1]
    agreement = max(((both["proxy"] > cut) == is_left).mean() for cut in both["proxy"])
    assert surrogates["agreement"][1] == pytest.approx(agreement)
    assert (
        tree.predict(frame, type="node").value_counts().sort_index().tolist()
        == tree.nodes["n"][[2, 3]].tolist()
    )


@pytest.mark.parametrize(
    ("fitter", "formula", "options"),
    [(jt.lmtree, FORMULA, {}), (jt.lmtree, FORMULA, {"maxsurrogate": 1}), (jt.lmertree, MIXED_FORMULA, {})],
)
def test_sql_and_saved_files_keep_the_rows_at_the_node(frame, fitter, formula, options, tmp_path):
    tree = fitter(formula, frame, **options)
    expected = tree.predict(frame)
    connection = sqlite3.connect(":memory:")
    frame.to_sql("patients", connection)
    actual = pd.read_sql(f"SELECT {tree.to_sql()} AS y FROM patients", connection)["y"]
    connection.close()
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    tree.save(tmp_path / "tree.jaxtree")
    pd.testing.assert_series_equal(jt.load(tmp_path / "tree.jaxtree").predict(frame), expected)


def test_like_r_has_no_rows_to_route(frame):
    with pytest.raises(ValueError, match="like_r=True drops the rows"):
        jt.lmtree(FORMULA, frame, like_r=True, mia=True)
