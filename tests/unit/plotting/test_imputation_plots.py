"""The plots of imputed against observed values, and those of a model tree's confirmation."""

import numpy as np
import pandas as pd
import pytest
from plot_support import check_layout, find_artists, get_points, get_words

import jaxtree as jt


def test_distributions_show_the_observed_and_each_imputations_values():
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(400, size=100), "D")
    frame = pd.DataFrame({"x": x, "grade": np.where(x > 0, "high", "low"), "date": dates})
    frame = frame.mask(rng.random(frame.shape) < 0.2).assign(z=x + rng.normal(size=100))
    imputations = jt.impute(frame, m=3, method="pmm")
    figure = check_layout(imputations.plot("distributions"))
    numbers, levels, _ = figure.axes
    assert get_points(numbers, "observed")[0, 50] == frame["x"].quantile(0.5, "lower")
    medians = [line.get_xdata()[50] for line in find_artists(numbers, "imputed")]
    assert medians == [completed["x"][frame["x"].isna()].quantile(0.5, "lower") for completed in imputations]
    assert get_points(levels, "observed")[1, 0] == pytest.approx((frame["grade"].dropna() == "high").mean())
    assert f"x: {frame['x'].isna().sum()} imputed" in get_words(figure)
    new_rows = imputations.impute(frame[:3].assign(x=np.nan, grade=None))
    check_layout(new_rows.plot("distributions", columns=["x", "grade"]))


def test_a_model_trees_confirmation_shows_the_held_out_coefficients(tmp_path):
    rng = np.random.default_rng(1)
    arm, z = rng.integers(2, size=(2, 480))
    data = pd.DataFrame({"y": 3 * arm * z + rng.normal(size=480), "arm": np.where(arm, "B", "A"), "z": z})
    discovery = jt.discover_confirm("y ~ arm | z", data)
    discovery.confirmation.save(tmp_path / "confirmation")
    confirmation = jt.load(tmp_path / "confirmation")
    _, effects = check_layout(confirmation.plot("leaves")).axes
    expected = confirmation.nodes.query("term == 'armB'")["estimate"]
    assert get_points(effects, "estimates")[0] == pytest.approx(expected.tolist())
    assert effects.get_title() == "arm: B vs A"
    assert any("(arm: B vs A)" in words for words in get_words(check_layout(confirmation.plot())))
    for kind in ("tree", "contrasts", "leaves"):
        words = get_words(check_layout(discovery.plot(kind, labels={"arm": "Drug", "B": "new"})))
        assert any("Drug: new vs A" in text for text in words)


def test_a_discovery_tree_draws_only_the_tested_coefficients():
    rng = np.random.default_rng(1)
    arm, z, baseline = rng.integers(2, size=(3, 480))
    data = pd.DataFrame({"y": 3 * arm * z + rng.normal(size=480), "arm": arm, "z": z, "baseline": baseline})
    discovery = jt.discover_confirm("y ~ arm + baseline | z", data, m=2, parm="arm")
    assert not any("baseline" in words for words in get_words(check_layout(discovery.plot())))
    assert any("baseline" in words for words in get_words(discovery.plot("leaves")))
