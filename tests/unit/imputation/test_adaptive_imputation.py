"""The default imputation models: subgroups, the evident support, two levels and derived columns."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special

import jaxtree as jt
from jaxtree.imputation.support import UNBOUNDED, infer_support

SHAPE = (20, 500)  # datasets and rows; most tests share the kernels of this size


def mask_values(rng, values, probability=0.3):
    return np.where(rng.random(values.shape) < probability, np.nan, values)


def impute_column(columns, name, levels=None, **options):
    """The completed column, with the axes (imputations, datasets, rows)."""
    batch = jt.Batch({key: np.broadcast_to(values, SHAPE) for key, values in columns.items()}, levels)
    return jt.impute(batch, m=2, maxit=1, **options).column(name).values.reshape(2, *SHAPE)


def compute_slope(y, x, mask):
    y, x, mask = np.broadcast_arrays(y, x, mask)
    return np.polyfit(x[mask], y[mask], 1)[0]


@pytest.mark.parametrize("incomplete", ["y", "z"])
def test_an_interaction_is_preserved_by_default_and_weakened_by_additive_models(incomplete):
    rng = np.random.default_rng(0)
    z, error = rng.normal(size=(2, *SHAPE))
    arm = rng.integers(2, size=SHAPE)
    complete = {"y": arm * z + error, "z": z, "arm": arm}
    columns = complete | {incomplete: mask_values(rng, complete[incomplete])}

    def estimate_interaction(method):
        data = complete | {incomplete: impute_column(columns, incomplete, method=method)}
        return compute_slope(data["y"], data["z"], arm == 1) - compute_slope(data["y"], data["z"], arm == 0)

    assert estimate_interaction("auto") == pytest.approx(1, abs=0.06)
    assert estimate_interaction("additive") < 0.87


def test_the_leaves_of_a_tree_keep_their_means_and_stay_flat():
    rng = np.random.default_rng(1)
    x, z, w, error = rng.normal(size=(4, *SHAPE))
    leaf = (x > 0) * (1 + (z > 0.5))
    y = impute_column({"y": mask_values(rng, 2 * leaf + error), "x": x, "z": z, "w": w}, "y")
    for index in range(3):
        assert y[:, leaf == index].mean() == pytest.approx(2 * index, abs=0.08)
        assert abs(compute_slope(y, x, leaf == index)) < 0.07


def test_a_binary_column_keeps_an_interaction():
    rng = np.random.default_rng(2)
    z = rng.normal(size=SHAPE)
    arm = rng.integers(2, size=SHAPE)
    y = (2 * arm * z + rng.logistic(size=SHAPE) > 0) * 1.0
    completed = impute_column({"y": mask_values(rng, y), "z": z, "arm": arm}, "y", {"y": ["no", "yes"]})
    assert abs(compute_slope(completed, z, arm == 0)) < 0.02
    assert compute_slope(completed, z, arm == 1) == pytest.approx(compute_slope(y, z, arm == 1), abs=0.02)


def test_numbers_extrapolate_beyond_the_observed_range():
    rng = np.random.default_rng(3)
    x, error = rng.normal(size=(2, *SHAPE))
    completed = impute_column({"y": np.where(x > 1, np.nan, x + error / 4), "x": x}, "y")
    assert completed[:, x > 1].mean() == pytest.approx(x[x > 1].mean(), abs=0.03)


@pytest.mark.parametrize(
    ("transform", "is_supported"),
    [
        (lambda y: np.round(50 + 10 * y), lambda values: values % 1 == 0),
        (lambda y: np.round(7 + y, 1), lambda values: values == np.round(values, 1)),
        (lambda y: 5 * np.round(20 + 4 * y), lambda values: values % 5 == 0),
        (np.exp, lambda values: values > 0),
        (lambda y: -np.exp(y), lambda values: values < 0),
        (lambda y: np.maximum(y, -2), lambda values: values >= -2),
        (special.expit, lambda values: (values > 0) & (values < 1)),
        (lambda y: np.round(np.exp(y)), lambda values: (values >= 0) & (values % 1 == 0)),
        (lambda y: np.round(y).clip(-2, 2) ** 3, lambda values: np.isin(values, [-8, -1, 0, 1, 8])),
    ],
)
def test_imputed_values_stay_within_the_evident_support(transform, is_supported):
    rng = np.random.default_rng(4)
    x, error = rng.normal(size=(2, *SHAPE))
    y = mask_values(rng, transform(x + error), special.expit(abs(x) - 1.5))
    assert is_supported(impute_column({"y": y, "x": x}, "y")).all()


def test_skewed_and_zero_inflated_columns_keep_their_distribution():
    rng = np.random.default_rng(5)
    x, error = rng.normal(size=(2, *SHAPE))
    for y in (np.exp(x + error / 2), np.maximum(x + error, 0)):
        masked = mask_values(rng, y)
        imputed = impute_column({"y": masked, "x": x}, "y")[:, np.isnan(masked)]
        for cut in np.quantile(y, [0.1, 0.5, 0.9]):
            assert (imputed <= cut).mean() == pytest.approx((y <= cut).mean(), abs=0.025)


def test_frequent_values_with_gaps_are_levels():
    assert infer_support(np.repeat(2.0 ** np.arange(12), 10), UNBOUNDED) is None
    assert infer_support(np.repeat(np.arange(12.0), 10), UNBOUNDED) == (-0.5, 11.5, 0, 1)


def test_draws_fit_the_dtype():
    rng = np.random.default_rng(6)
    x = np.sort(rng.normal(size=500))
    y = pd.Series(np.round(95 + 20 * x + rng.normal(size=500))).mask(x > 1.4)
    for frame in (
        pd.DataFrame({"x": x, "y": y.astype("Int8")}),
        pl.DataFrame({"x": x, "y": y.astype("Int8")}),
    ):
        completed = jt.impute(frame, m=1)[0]["y"]
        assert completed.dtype == frame["y"].dtype
        assert y.max() < completed.max() <= 127
    decimals = pd.DataFrame({"x": x, "y": y.map(Decimal, na_action="ignore")})
    assert {type(value) for value in jt.impute(decimals, m=1)[0]["y"]} == {Decimal}


def generate_growth(rng):
    """100 persons at 5 times, with random slopes of SD 1 whose mean is the person's `moderator`."""
    person, time = np.divmod(np.arange(SHAPE[1]), 5)
    intercept, slope, moderator = rng.normal(size=(3, SHAPE[0], 100))[..., person]
    y = 2 * intercept + (slope + moderator) * time + rng.normal(size=SHAPE)
    return {"y": y, "time": time, "moderator": moderator, "person": person}


def fit_person_slopes(y):
    return y.reshape(*y.shape[:-1], 100, 5) @ (np.arange(5) - 2) / 10


def test_growth_curves_keep_the_variance_of_their_slopes():
    rng = np.random.default_rng(7)
    columns = generate_growth(rng)
    dropout_time = rng.integers(2, 7, size=(SHAPE[0], 100))[:, columns["person"]]
    masked = np.where(columns["time"] >= dropout_time, np.nan, columns["y"])
    completed = impute_column(columns | {"y": masked}, "y", cluster="person")
    assert fit_person_slopes(completed).var() == pytest.approx(
        fit_person_slopes(columns["y"]).var(), rel=0.06
    )


def test_a_cluster_level_moderator_keeps_its_relation_to_the_slopes():
    rng = np.random.default_rng(8)
    columns = generate_growth(rng)
    masked = mask_values(rng, columns["moderator"][:, ::5]).repeat(5, axis=1)
    completed = impute_column(columns | {"moderator": masked}, "moderator", cluster="person")
    slopes = fit_person_slopes(columns["y"])
    assert compute_slope(slopes, completed[..., ::5], True) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(("cuts", "is_ordered"), [([0], False), ([-3, 0, 3], True), ([-2, 2], False)])
def test_levels_agree_within_clusters_as_often_as_in_the_complete_data(cuts, is_ordered):
    rng = np.random.default_rng(9)
    person = np.arange(SHAPE[1]) // 5
    x = rng.normal(size=SHAPE)
    y = np.digitize(4 * rng.normal(size=(SHAPE[0], 100))[:, person] + x + rng.logistic(size=SHAPE), cuts)
    levels = {"y": pd.CategoricalDtype(range(len(cuts) + 1), is_ordered)}
    completed = impute_column(
        {"y": mask_values(rng, y), "x": x, "person": person}, "y", levels, cluster="person"
    )

    def compute_change_rate(codes):
        return (np.diff(codes.reshape(-1, 5)) != 0).mean()

    assert compute_change_rate(completed) == pytest.approx(compute_change_rate(y), abs=0.02)


@pytest.mark.parametrize("level_count", [2, 4])
@pytest.mark.parametrize("slope_sd", [0, 1.2])
def test_a_clustered_factor_keeps_its_random_slopes(level_count, slope_sd):
    rng = np.random.default_rng(5)
    site = np.arange(SHAPE[1]) // 25
    intercepts, slopes = rng.normal(size=(2, SHAPE[0], 20))[..., site]
    x = rng.normal(size=SHAPE)
    latent = intercepts / 2 + (0.5 + slope_sd * slopes) * x + rng.logistic(size=SHAPE)
    y = np.digitize(latent, [0] if level_count == 2 else [-1, 0, 1]) * 1.0
    incomplete = mask_values(rng, y)
    levels = {"y": pd.CategoricalDtype(range(level_count), ordered=True)}
    imputed = impute_column({"y": incomplete, "x": x, "site": site}, "y", levels, cluster="site")

    def compute_slope_variance(values):
        """The covariance, over the sites, of the slopes of the observed rows and of the missing ones."""
        is_missing = np.isnan(incomplete)
        products = (values - values.mean()) * x
        observed, missing = (
            (products * mask).reshape(-1, 20, 25).sum(2) / mask.reshape(-1, 20, 25).sum(2).clip(1)
            for mask in (~is_missing, is_missing)
        )
        return np.cov(observed.ravel(), missing.ravel())[0, 1] / y.var()

    actual = np.mean([compute_slope_variance(values) for values in imputed])
    assert actual == pytest.approx(compute_slope_variance(y), rel=0.25, abs=0.02)
    assert compute_slope_variance(y) > 0.06 * slope_sd - 0.02


def generate_measurements(seed):
    rng = np.random.default_rng(seed)
    height = rng.normal(1.7, 0.1, size=500)
    weight = rng.normal(25, 3, size=500) * height**2
    bmi = weight / height**2
    frame = pd.DataFrame({"weight": weight, "height": height, "y": bmi + rng.normal(size=500)})
    return frame.mask(rng.random(frame.shape) < [0.2, 0.2, 0.1]).dropna(how="all")


@pytest.mark.parametrize("is_present", [True, False])
def test_derived_columns_follow_their_inputs(is_present, tmp_path):
    frame = generate_measurements(0)
    if is_present:
        frame["bmi"] = frame["weight"] / frame["height"] ** 2
    imputations = jt.impute(frame, m=2, derived={"log_bmi": "log(bmi)", "bmi": "weight / height^2"})
    predictors = imputations.table()["predictors"]
    assert "bmi" in predictors["y"] and predictors["weight"] == ["height", "y"]
    imputations.save(tmp_path / "file")
    new_rows = jt.load(tmp_path / "file").impute(frame[:5])
    for completed in (*imputations, *new_rows):
        assert completed.notna().all(axis=None)
        np.testing.assert_allclose(
            completed["bmi"], completed["weight"] / completed["height"] ** 2, rtol=1e-14
        )
        np.testing.assert_allclose(completed["log_bmi"], np.log(completed["bmi"]), rtol=1e-14)
    final_mean = imputations.traces().query("column == 'bmi'")["mean"].iloc[-1]
    assert final_mean == pytest.approx(
        imputations[1]["bmi"][frame[["weight", "height"]].isna().any(axis=1)].mean()
    )
    assert (imputations[0]["y"] - imputations[0]["bmi"]).std() < 1.2


def test_derived_columns_of_a_batch_and_of_polars_match_those_of_a_frame():
    frames = [generate_measurements(seed) for seed in range(2)]
    options = {"m": 2, "derived": {"bmi": "weight / height^2"}}
    expected = jt.impute(frames[1], **options)[1].to_numpy()
    np.testing.assert_array_equal(jt.impute(jt.Batch.from_frames(frames), **options)[1][1], expected)
    np.testing.assert_array_equal(jt.impute(pl.from_pandas(frames[1]), **options)[1].to_numpy(), expected)


def test_a_derived_column_compares_factors_with_their_levels(tmp_path):
    rng = np.random.default_rng(0)
    grade = pd.Categorical.from_codes(rng.integers(3, size=120), ["low", "medium", "high"], ordered=True)
    frame = pd.DataFrame(
        {"x": rng.normal(size=120), "arm": rng.choice(["drug", "placebo"], 120), "grade": grade}
    )
    frame = frame.mask(rng.random(frame.shape) < 0.15).assign(y=rng.normal(size=120))
    derived = {"product": "(arm == 'drug') * x + (grade > 'low')"}
    imputations = jt.impute(frame, m=2, method="sample", derived=derived)
    imputations.save(tmp_path / "imputations", rows=True)
    new_rows = jt.load(tmp_path / "imputations").impute(frame[:5].assign(arm=None))
    for completed in (*imputations, *new_rows):
        expected = (completed["arm"] == "drug") * completed["x"] + (completed["grade"] > "low")
        np.testing.assert_allclose(completed["product"], expected)
    with pytest.raises(ValueError, match="level 'Drug'"):
        jt.impute(frame, derived={"product": "(arm == 'Drug') * x"})
