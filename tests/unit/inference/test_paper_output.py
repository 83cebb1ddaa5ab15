"""Tables, reports and plots for a paper."""

import re

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from plot_support import check_layout, find_artists, get_points, get_texts, get_words
from trial_support import TRIAL

import jaxtree as jt
from jaxtree.data.number_format import format_intervals, format_p_value
from jaxtree.formula.expressions import parse_expression
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.term_labels import describe_expression

LABELS = {"age": "Age & _years_", "arm": "treatment", ("arm", "A"): "placebo", "B": "drug"}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def logistic_tree():
    return jt.glmtree("well ~ arm | age + bmi + sex", TRIAL, family="binomial", maxdepth=1)


@pytest.fixture(scope="module")
def mixed_tree():
    return jt.lmertree("y ~ arm | site | age + bmi + sex", TRIAL, maxdepth=1)


@pytest.fixture(scope="module")
def tree():
    return jt.ctree("y ~ age + bmi + sex + arm", TRIAL)


def read_numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


def test_a_table_has_rules_sizes_and_odds_ratios(logistic_tree, tmp_path):
    table = logistic_tree.to_table(exponentiate=True, labels=LABELS)
    cut = f"{logistic_tree.nodes.at[1, 'cut']:g}"
    assert table["Subgroup"].tolist() == [f"Age & _years_ is at most {cut}", f"Age & _years_ is above {cut}"]
    assert table["Rows"].tolist() == logistic_tree.predict(TRIAL, "node").value_counts().sort_index().tolist()
    for node, cell in table["treatment: drug vs placebo, odds ratio (95% CI)"].items():
        expected = np.exp(
            [logistic_tree.coef().at[node, "armB"], *logistic_tree.confint().loc[(node, "armB")]]
        )
        assert read_numbers(cell) == pytest.approx(expected, abs=0.005)
    assert r"Age \& \_years\_" in table.to_latex() and r"95\% CI" in table.to_latex()
    assert r"\textless{} 0.001" in table.to_latex() and "< 0.001" in table.to_latex(escape=False)
    table.to_latex(tmp_path / "table.tex", caption="$p < 1$")
    assert r"\caption{$p < 1$}" in (tmp_path / "table.tex").read_text()
    assert "Age &amp; _years_" in table.to_html()
    table.to_excel(tmp_path / "table.xlsx")
    assert pd.read_excel(tmp_path / "table.xlsx")["Subgroup"].tolist() == table["Subgroup"].tolist()


def test_a_report_says_what_the_table_does_in_words(mixed_tree):
    table = mixed_tree.to_table()
    report = mixed_tree.report()
    sites = TRIAL.groupby(mixed_tree.predict(TRIAL, "node"))["site"].nunique()
    assert table["Clusters"].tolist() == sites.tolist()
    estimate, interval = table.at[3, "arm: B vs A (95% CI)"].split(" (")
    assert f"the effect of arm: B vs A was {estimate} (95% CI {interval[:-1]}, p < 0.001)" in report
    assert "400 rows in 20 clusters of site" in report and "random intercepts for site" in report
    assert not re.search(r"[\[\]&|']|<=|Intercept\)|armB", report)


@pytest.mark.parametrize(
    ("fitter", "formula", "heading"),
    [
        (jt.ctree, "y ~ age + arm", "Mean y (95% CI)"),
        (jt.ctree, "well ~ age + arm", "well: True, % (95% CI)"),
        (jt.ctree, "Surv(bmi, well) ~ age + arm", "Median bmi (95% CI)"),
        (
            lambda *arguments: jt.multibinary_tree(*arguments, folds=0, maxdepth=1),
            "well + I(sex == 'boy') ~ age",
            "sex = boy, % (95% CI)",
        ),
        (
            lambda *arguments: jt.mob(*arguments, loss=lambda theta, x, y: (y - x @ theta) ** 2, maxdepth=1),
            "y ~ arm | age",
            "arm: B vs A (95% CI)",
        ),
    ],
)
def test_every_kind_of_tree_has_a_table_and_a_report(fitter, formula, heading):
    tree = fitter(formula, TRIAL)
    assert tree.n_leaves > 1
    for result in (tree, tree.prune(maxdepth=0)):
        cells = result.to_table()[heading]
        assert len(cells) == result.n_leaves
        assert all(cell.split(" (")[0] in result.report() for cell in cells)


def test_a_separated_leaf_has_no_odds_ratio():
    data = TRIAL.assign(well=TRIAL["well"] | (TRIAL["arm"] == "B"))
    with pytest.warns(UserWarning, match="separat"):
        tree = jt.glmtree("well ~ arm | age + bmi + sex", data, family="binomial", maxdepth=0)
    assert tree.to_table(True).iloc[0, -1] == "not estimable"


@pytest.mark.parametrize(
    ("p_value", "expected"),
    [
        (0.0498, "p = 0.0498"),
        (0.04999, "p = 0.04999"),
        (0.0503, "p = 0.0503"),
        (0.05, "p = 0.050"),
        (0.2, "p = 0.200"),
        (0.00099, "p < 0.001"),
        (1.0, "p > 0.999"),
    ],
)
def test_a_p_value_stays_on_its_side_of_alpha(p_value, expected):
    assert format_p_value(p_value) == expected


def test_a_column_has_one_number_of_decimals():
    estimates = np.array([-0.001, 12.3456, 1234.5])
    margins = np.array([0.03, 0.4, 5])
    assert format_intervals(estimates, estimates - margins, estimates + margins) == [
        "0.00 (-0.03 to 0.03)",
        "12.35 (11.95 to 12.75)",
        "1,234.50 (1,229.50 to 1,239.50)",
    ]


def test_sixteen_leaves_fit_a_page():
    x = np.random.default_rng(0).random((1000, 4)).round(3)
    data = pd.DataFrame(x, columns=["baseline", "age", "dose", "duration"]).assign(y=(x > 0.5) @ [8, 4, 2, 1])
    figure = check_layout(jt.ctree("y ~ .", data).plot())
    assert len(figure.axes) == 16 and (figure.get_size_inches() <= [7, 9]).all()
    assert min(text.get_fontsize() for text in get_texts(figure)) >= 7


@pytest.mark.parametrize("orientation", ["vertical", "horizontal"])
def test_size_font_title_and_labels(mixed_tree, orientation):
    figure = mixed_tree.plot(
        figsize=(7, 5), fontsize=10, title="Figure $1$", labels=LABELS, orientation=orientation
    )
    words = get_words(check_layout(figure))
    assert figure.get_size_inches().tolist() == [7, 5] and figure.get_suptitle() == "Figure $1$"
    assert {text.get_fontsize() for text in get_texts(figure)} == {8.75, 10, 12}
    assert {"Age & _years_", "placebo", "drug"} <= set(words)
    assert any(word.startswith("treatment: drug vs placebo") for word in words)
    assert not any(re.search(r"Intercept|armB|\barm\b", word) for word in words)


def test_a_plot_that_is_too_large_shrinks_and_says_so(tree):
    with pytest.warns(UserWarning, match="fits its size only with fontsize="):
        figure = tree.plot(figsize=(2, 2), fontsize=10)
    assert figure.get_size_inches().tolist() == [2, 2]


def test_plots_stay_inside_the_users_axes(tree):
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 5))
    assert tree.plot(ax=left, title="A") is figure and pyplot.get_fignums() == [figure.number]
    figure.draw_without_rendering()
    for artist in (*left.texts, *left.child_axes):
        assert all(left.bbox.contains(*corner) for corner in artist.get_window_extent().corners())
    new = TRIAL[:50].assign(y=TRIAL["y"] + 1)
    tree.plot("observed", data=new, ax=right)
    assert get_points(right, "points") == pytest.approx(np.array([tree.predict(new), new["y"]]))
    assert left.get_title() == "A" and right.get_xlabel() == "Predicted y"
    with pytest.raises(ValueError, match="does not go with ax="):
        tree.plot(ax=left, figsize=(3, 3))


def test_several_nodes_splits_and_residuals_by_cluster(tree, mixed_tree):
    inner = tree.nodes.query("not is_leaf").index
    assert len(check_layout(tree.plot("splits", node="inner")).axes) == len(inner) > 1
    (axes,) = check_layout(mixed_tree.plot("clusters")).axes
    sites = [int(label.get_text()) for label in axes.get_xticklabels()]
    medians = mixed_tree.residuals().groupby(TRIAL["site"]).median()
    assert get_points(axes, "median")[1, ::2] == pytest.approx(medians[sites])
    new = TRIAL[::9]
    points = get_points(mixed_tree.plot("observed", data=new).axes[0], "points")
    assert points == pytest.approx(np.array([mixed_tree.predict(new), new["y"]]))


def test_survival_panels_have_bands_numbers_at_risk_and_every_mark():
    data = TRIAL.assign(time=np.exp(TRIAL["y"] / 3), event=TRIAL["bmi"] < 26)
    (axes,) = check_layout(jt.ctree("Surv(time, event) ~ sex", data, maxdepth=0).plot()).axes
    assert len(get_points(axes, "censored")[0]) == (~data["event"]).sum() > 160
    at_risk = [int(text.get_text()) for text in find_artists(axes, "footer")]
    assert at_risk == [(data["time"] >= time).sum() for time in axes.get_xticks()]
    assert np.ptp(find_artists(axes, "band")[0].get_paths()[0].vertices[:, 1]) > 0.5


def test_whole_levels_have_no_decimals():
    tree = jt.ctree("y ~ dose", TRIAL.assign(dose=pd.Categorical(10.0 * (TRIAL["age"] > 50))))
    assert {"0", "10"} <= {text.get_text() for text in tree.plot().texts}
    assert tree.to_table()["Subgroup"].tolist() == ["dose is 0", "dose is 10"]


def test_an_ordinal_model_plots_its_coefficients():
    data = TRIAL.assign(grade=pd.qcut(TRIAL["y"], 3, ["low", "mid", "high"]))
    model = jt.glmer("grade ~ arm + (1 | site)", data, family="ordinal")
    assert "arm: B vs A" in get_words(check_layout(model.plot()))
    with pytest.raises(ValueError, match="kind='residuals' is not one of 'coefficients', 'ranef'"):
        model.plot("residuals")


def test_an_ordinal_trees_intercept_is_named():
    data = TRIAL.assign(grade=pd.qcut(TRIAL["y"], 3, ["low", "mid", "high"]))
    tree = jt.glmtree("grade ~ arm | age + bmi + sex", data, family="ordinal", maxdepth=0)
    assert "Odds of grade above low at arm = A (95% CI)" in tree.to_table(True)
    assert "Intercept" not in tree.report()


def test_computed_terms_are_in_words():
    tree = jt.ctree("y ~ I(age > 50) + factor(arm) + I(sex %in% c('boy')) + cut(bmi, 3)", TRIAL, maxdepth=2)
    table = tree.to_table(labels=LABELS)
    conditions = set(table["Subgroup"].str.split("; ").sum())
    assert {"Age & _years_ is above 50", "Age & _years_ is at most 50", "treatment is placebo"} <= conditions
    assert "variables were age above 50, arm, sex = boy and bmi." in tree.report()
    assert {"age above 50", "arm"} <= set(get_words(check_layout(tree.plot())))
    assert "elderly is True" in tree.report(labels={"I(age > 50)": "elderly"})
    columns = TRIAL.assign(**{"I(age > 50)": TRIAL["age"] > 50, "factor(arm)": TRIAL["arm"]})
    nodes = tree.predict(TRIAL, "node")
    for node, rule in tree.rules().items():
        assert columns.query(rule).index.equals(TRIAL.index[nodes == node])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(!(age <= -1))", "age above -1"),
        ("I(visit %in% 1:3)", "visit = 1, 2 or 3"),
        ("I(arm != 'A')", "arm not A"),
        ("is.na(bmi)", "bmi missing"),
        ("I(a > b & e & (c < 1 | d))", "(a above b and e and (c below 1 or d))"),
        ("relevel(factor(arm), ref = 'B')", "arm"),
        ("I(log(dose)^2)", "log(dose)^2"),
    ],
)
def test_term_labels(term, expected):
    assert describe_expression(parse_expression(term), DisplayNames()) == expected


def test_a_printed_table_has_whole_rules(tree):
    table = tree.to_table(labels={"age": "age at randomisation, in whole years since the date of birth"})
    assert all(rule in repr(table) and rule in table._repr_html_() for rule in table["Subgroup"])


def test_sums_of_weights_are_not_called_rows(tmp_path):
    tree = jt.ctree("y ~ age + arm", TRIAL.assign(w=TRIAL["bmi"] / 7), weights="w", maxdepth=1)
    assert "Total weight" in tree.to_table()
    assert f"included a total weight of {TRIAL['bmi'].sum() / 7:,.1f}." in tree.report()
    tree.save(tmp_path / "tree")
    with pytest.raises(ValueError, match="need the training rows"):  # for the robust standard error
        jt.load(tmp_path / "tree").prune(maxdepth=0).confint()


def test_a_report_names_the_offset_and_the_trials():
    data = TRIAL.assign(trials=4, fraction=(TRIAL["well"] + 1) / 4)
    formula = "fraction ~ arm + offset(log(bmi)) | age + bmi + sex"
    report = jt.glmtree(formula, data, family="binomial", weights="trials", maxdepth=0).report()
    assert "The offset was log(bmi)." in report and "numbers of trials were given by trials" in report
    assert "included 400 rows" in report


def make_three_arm_trial():
    """Nobody above the age of 50 has the reference arm A."""
    is_old = TRIAL["age"] > 50
    arm = TRIAL["arm"].where(TRIAL["sex"] == "boy", "C").mask(is_old & (TRIAL["arm"] == "A"), "C")
    return TRIAL.assign(arm=arm, y=TRIAL["y"] + 5 * is_old)


@pytest.mark.parametrize(
    ("fitter", "formula"), [(jt.lmtree, "y ~ arm | age"), (jt.lmertree, "y ~ arm | site | age")]
)
def test_a_leaf_without_the_reference_level_has_no_contrast_with_it(fitter, formula, tmp_path):
    with pytest.warns(UserWarning, match="aliased"):
        tree = fitter(formula, make_three_arm_trial(), maxdepth=1)
    tree.save(tmp_path / "tree")
    for result in (tree, jt.load(tmp_path / "tree")):
        cells = result.to_table().filter(like="95% CI")
        assert (cells == "not estimable").to_numpy().tolist() == [[False] * 3, [True] * 3]
        effects = result.predict_effect(pd.DataFrame({"age": [30, 70]}), "arm", values=("A", "B"))
        assert effects["estimate"].isna().tolist() == [False, True]
        assert "Not estimable: (Intercept), armB, armC" in str(result.summary())
    check_layout(tree.plot())
    with pytest.raises(ValueError, match="must be an ordered pair"):
        tree.predict_effect(TRIAL, "arm", values={"A", "B"})


@pytest.mark.filterwarnings("ignore:.*aliased")
def test_a_dataset_without_a_level_of_its_batch_has_its_own_table():
    data = make_three_arm_trial()[["y", "arm", "age"]]
    subset = data[data["arm"] != "A"]
    tree = jt.lmtree("y ~ arm | age", jt.Batch.from_frames([data, subset]), maxdepth=1)[1]
    expected = jt.lmtree("y ~ arm | age", subset, maxdepth=1)
    pd.testing.assert_frame_equal(tree.confint(), expected.confint())
    pd.testing.assert_frame_equal(tree.to_table()[expected.to_table().columns], expected.to_table())
    pd.testing.assert_frame_equal(tree.predict_effect(subset, "arm"), expected.predict_effect(subset, "arm"))


def test_six_coefficients_fit_a_page():
    data = TRIAL.assign(
        y=TRIAL["y"] + 9 * (TRIAL["age"] > 35) + 30 * (TRIAL["age"] > 50) + 9 * (TRIAL["age"] > 65)
    )
    tree = jt.lmtree("y ~ arm * sex + bmi + site | age", data, maxdepth=2)
    figure = check_layout(tree.plot("coefficients"))
    assert tree.n_leaves == 4
    assert (figure.get_size_inches() <= [7, 9]).all()


def test_long_names_of_two_arms_are_not_rotated(logistic_tree):
    figure = check_layout(logistic_tree.plot(labels={"B": "Intensive blood-pressure control"}))
    assert {label.get_rotation() for label in figure.axes[0].get_xticklabels()} == {0}
