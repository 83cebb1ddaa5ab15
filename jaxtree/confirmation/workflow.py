"""The `discover_confirm` function: divide, impute each half, grow, confirm and prune."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from jaxtree.confirmation.confirm import prune_unconfirmed, run_confirmation
from jaxtree.confirmation.discovery import Discoveries, Discovery
from jaxtree.confirmation.holdout import Holdout, check_unimputed, divide_rows
from jaxtree.confirmation.options import ConfirmationOptions, OutcomeTypes
from jaxtree.confirmation.plans import plan_conditional_tree, plan_model_tree
from jaxtree.confirmation.report import Protocol
from jaxtree.data.arguments import check_number
from jaxtree.data.batch import Batch, as_datasets
from jaxtree.data.frames import require_column
from jaxtree.data.statuses import get_error_masks
from jaxtree.data.totals import require_no_totals_row
from jaxtree.formula.tree_formula import split_at_bars
from jaxtree.imputation.completion import UserFrame
from jaxtree.imputation.derived import parse_derived
from jaxtree.imputation.impute import impute
from jaxtree.imputation.request import MethodOption
from jaxtree.imputation.source import Source
from jaxtree.model_based.options import Parm

_HALF_NAMES = ("discovery", "confirmation")


def discover_confirm(
    formula: str,
    data: UserFrame | Batch,
    *,
    m: int = 30,
    prop: float = 0.5,
    strata: str | None = None,
    cluster: str | None = None,
    within: bool = False,
    discovery: str | None = None,
    alpha: float = 0.05,
    discovery_alpha: float | None = None,
    testtype: str = "bonferroni",
    splitstat: str | None = None,
    minsplit: float | None = None,
    minbucket: float | None = None,
    minprob: float | None = None,
    maxdepth: int | None = None,
    family: str | None = None,
    link: str | None = None,
    parm: Parm = None,
    minsize: float | None = None,
    maxit: int = 5,
    method: MethodOption = None,
    derived: Mapping[str, str] | None = None,
    auxiliary: str | Iterable[str] = (),
    outcome_type: OutcomeTypes = "auto",
    adjust: str = "holm",
    min_node: int = 5,
    level: float = 0.95,
    small_sample: bool | None = None,
    like_r: bool = False,
    seed: int = 0,
) -> Discovery | Discoveries:
    """Find subgroups in one half of the data and test them in the other, imputing each half alone.

    Args:
        formula: `"y ~ z1 + z2"` for a conditional inference tree, `"y ~ arm | z1 + z2"` for a model-based
            tree, or `"y ~ arm | site | z1 + z2"` for a GLMM tree. A dot leaves out `cluster` and `auxiliary`.
        data: A pandas or polars frame, or a `Batch`, with or without missing values.
        m: The number of imputations of each half.
        prop: The fraction of rows, or of clusters, that goes to discovery.
        strata: The name of a column, each of whose values is divided in that proportion.
        cluster: The name of a column of clusters; for a GLMM tree, by default its coarsest grouping. Each
            goes whole to one half, the imputation models have two levels, the confirmation is
            cluster-robust, and a pooled tree allows for the clusters too.
        within: For a conditional inference tree with few clusters. Each is halved, the tree is grown on the
            outcome centred by cluster, and a split must also hold with cluster fixed effects.
        discovery: "stacked" for `ctree_stacked`, which finds more and is the default without bars, or
            "pooled" for a tree with pooled tests.
        alpha: The level of the confirmation, and of the discovery tree unless `discovery_alpha` is given.
        discovery_alpha: The level of the discovery tree.
        testtype: "bonferroni" adjusts the discovery tree's p-values for the number of variables;
            "univariate" does not.
        splitstat: Without bars, the statistic that chooses the cut: "quadratic" (the default) or "maximum".
        minsplit: Without bars, the minimum number of rows in a node that is tested; by default 20.
        minbucket: Without bars, the minimum number of rows in a child; by default 7.
        minprob: Without bars, the minimum fraction of its parent's rows in a child; by default 0.01.
        maxdepth: The maximum number of splits on a path.
        family: With bars, the family, as for `glmtree` and `glmertree`. By default the model is linear.
        link: With bars, the link function; by default the family's own.
        parm: With bars, the coefficients that are tested, as for `lmtree`. By default all are, so a
            difference in the intercept alone can confirm a split; name the treatment to prevent that.
        minsize: With bars, the minimum number of rows in a child; by default 10 per coefficient.
        maxit: The number of iterations of the imputation.
        method: The imputation methods, as for `impute`.
        derived: Columns that are computed from others, as for `impute`.
        auxiliary: Columns that join the formula's in the imputation models, but are never split on.
        outcome_type: Without bars, the model of each outcome, as for `confirm`.
        adjust: The adjustment of the confirmation's p-values over the splits, as for `confirm`.
        min_node: A leaf or side with fewer confirmation rows in some imputation is not tested.
        level: The confidence level of the intervals.
        small_sample: Without bars, whether cluster-robust tests use CR2 variances, as for `confirm`.
        like_r: The confirmation assumes one variance in all groups, as for `confirm`.
        seed: Fixes the division and the imputations; the confirmation half's use `seed + 1`.

    Returns:
        A `Discovery` with `tree`, `confirmation`, `pruned` and `report()`, or for a `Batch` `Discoveries`.

    Example:
        >>> result = jt.discover_confirm("Ozone ~ Temp + Wind", jt.datasets.airquality(), m=10)
        >>> paragraphs = result.report()
    """
    m = int(check_number("m", m, 2, 10_000, whole=True))
    options = ConfirmationOptions(
        cluster, None, within, outcome_type, adjust, alpha, level, min_node, small_sample, like_r
    )
    arguments = {
        "alpha": alpha if discovery_alpha is None else check_number("discovery_alpha", discovery_alpha, 0, 1),
        "testtype": testtype,
        "splitstat": splitstat,
        "minsplit": minsplit,
        "minbucket": minbucket,
        "minprob": minprob,
        "maxdepth": maxdepth,
        "family": family,
        "link": link,
        "parm": parm,
        "minsize": minsize,
    }
    check_unimputed(data)
    source = Source.from_data(data)
    derived_columns = parse_derived(derived, source.datasets.columns)
    source = source.add_derived_columns(derived_columns)
    datasets = source.datasets
    auxiliary = [auxiliary] if isinstance(auxiliary, str) else list(auxiliary)
    for name in auxiliary:
        require_column(name, datasets.columns)
    if (part_count := len(split_at_bars(formula, datasets.columns)[1])) > 1:
        plan = plan_model_tree(formula, part_count > 2, datasets, auxiliary, discovery, arguments, options)
    else:
        plan = plan_conditional_tree(formula, datasets, auxiliary, discovery, arguments, options)
    derived_names = [
        name for target, expression in derived_columns.items() for name in (target, *expression.names())
    ]
    columns = list(dict.fromkeys([*plan.columns, *derived_names]))

    halves, statuses = divide_rows(source.data, prop, strata, plan.cluster, within, seed)
    if source.frame is not None:
        if statuses.failed[0]:
            raise ValueError(statuses.messages[0])
        for name in columns:  # a half no longer sums to its totals row
            require_no_totals_row(datasets.column(name), datasets.lengths)
        _require_observed_values(halves, [name for name in columns if name not in derived_columns])
    exclude = [name for name in datasets.columns if name not in columns]
    for name in method if isinstance(method, Mapping) else ():
        if name in exclude and name != plan.imputation_cluster:
            raise ValueError(f"method= names column {name!r}, which is not in the formula or in auxiliary=")
    imputations = []
    for offset, (name, half) in enumerate(zip(_HALF_NAMES, halves, strict=True)):
        settings = {"maxit": maxit, "method": method, "derived": derived, "seed": seed + offset}
        try:
            imputations.append(impute(half, m, exclude=exclude, cluster=plan.imputation_cluster, **settings))
        except ValueError as error:
            error.add_note(f"This happened while imputing the {name} half.")
            raise
    tree = plan.grow(imputations[0])
    options = replace(options, cluster=plan.cluster)
    confirmation = run_confirmation(tree, imputations[1], options, get_error_masks(statuses.messages))
    protocol = Protocol(
        columns, plan.grouping_columns, plan.discovery, plan.tree_options, strata, int(maxit), int(seed)
    )
    result_type = Discoveries if source.frame is None else Discovery
    return result_type(
        protocol, halves, imputations, tree, confirmation, prune_unconfirmed(tree, confirmation)
    )


def _require_observed_values(halves: Holdout, columns: Iterable[str]) -> None:
    """Raise for an empty column. The error of `impute` advises `exclude=`, which `discover_confirm` lacks."""
    parts = [as_datasets(half) for half in halves]
    for name in columns:
        is_empty = [bool(part.column(name).mark_missing().all()) for part in parts]
        if any(is_empty):
            scope = "" if all(is_empty) else f" in the {_HALF_NAMES[is_empty.index(True)]} half"
            raise ValueError(
                f"column {name!r} is empty{scope}; remove it from the formula, auxiliary= and derived="
            )
