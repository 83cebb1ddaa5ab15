"""The options of `impute`, checked against the data's columns."""

import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtree.data.arguments import check_choice, check_number, check_seed
from jaxtree.data.batch import Datasets, OneFrame, read_grouping_column
from jaxtree.data.columns import Column, Variable, get_numbers
from jaxtree.data.frames import require_column
from jaxtree.data.inspection import warn_of_empty_rows
from jaxtree.data.user_warnings import IdentifierWarning, warn_user
from jaxtree.imputation.derived import DerivedColumns, check_derived

FACTOR_METHODS = ("logreg", "polr", "polyreg")
DEFAULT_METHODS = ("auto", "additive")  # they choose each column's model by its kind
_METHODS = (*DEFAULT_METHODS, "pmm", "norm", *FACTOR_METHODS, "cart", "sample")
_MICE_CLUSTER_CODE = -2

type MethodOption = str | Mapping[str, str | None] | None
type PredictorsOption = Iterable[str] | Mapping[str, Iterable[str]] | pd.DataFrame | None


class ImputationRequest(NamedTuple):
    m: int
    maxit: int
    donors: int
    seed: int
    columns: dict[str, Column]  # those that may be imputed or predict, on the host
    cluster: Column | None
    common_method: str  # for all columns that it suits
    methods: dict[str, str]  # by column
    predictors: dict[str, frozenset[str]]  # of the columns that do not take all others
    derived: DerivedColumns

    def get_method(self, variable: Variable) -> str:
        """The method that the user chose for a column."""
        if variable.name in self.derived:
            return "derived"
        common_method = self.common_method if _is_suitable(self.common_method, variable) else "auto"
        return self.methods.get(variable.name, common_method)


def build_request(
    data: Datasets,
    *,
    m: int,
    maxit: int,
    method: MethodOption,
    predictors: PredictorsOption,
    exclude: Iterable[str] | None,
    cluster: str | None,
    derived: DerivedColumns,
    donors: int,
    seed: int,
) -> ImputationRequest:
    counts = (
        int(check_number("m", m, 1, 10_000, whole=True)),
        int(check_number("maxit", maxit, 1, 10_000, whole=True)),
        int(check_number("donors", donors, 1, 10_000, whole=True)),
        check_seed(seed),
    )
    clusters = None if cluster is None else read_grouping_column(data, "cluster", cluster)
    excluded = _check_names("exclude", () if exclude is None else exclude, data) | {cluster}
    with warnings.catch_warnings(action="ignore", category=IdentifierWarning):  # the plan leaves them out
        columns = _read_columns(data, [name for name in data.columns if name not in excluded])
    if isinstance(data, OneFrame) and not clusters:
        warn_of_empty_rows(columns.values())

    def check_modelled(option: str, names: Iterable[str]) -> frozenset[str]:
        checked = _check_names(option, names, data)
        for name in sorted(checked - columns.keys()):
            reason = "the cluster" if name == cluster else "left out"
            raise ValueError(f"{option}= names column {name!r}, which is {reason}")
        return checked

    common_method = "auto"
    methods = {}
    if isinstance(method, Mapping):
        check_modelled("method", method)
        for name, choice in method.items():
            methods[str(name)] = _check_method(f"method[{name!r}]", choice or "none", (*_METHODS, "none"))
            _check_suitable(methods[str(name)], columns[str(name)].variable)
    elif method is not None:
        common_method = _check_method("method", method, _METHODS)
        if not any(_is_suitable(common_method, column.variable) for column in columns.values()):
            raise ValueError(f"method={method!r} suits no column; to force it, give {{column: {method!r}}}")

    for name, expression in derived.items():
        check_modelled("derived", [name, *expression.names()])
        get_numbers(columns[name])
        if not any(columns[used_name].mark_missing().all() for used_name in expression.names()):
            check_derived(expression, columns, data.lengths)  # an empty input gets its own error
        if columns[name].variable.categorical:
            raise TypeError(f"the derived column {name!r} is boolean; convert it to numbers, 0 and 1")
        if name in methods:
            raise ValueError(f"column {name!r} is in both derived= and method=; remove it from one")

    predictor_sets = {}
    if isinstance(predictors, pd.DataFrame):
        predictors = _read_predictor_matrix(predictors)
    if isinstance(predictors, Mapping):
        check_modelled("predictors", predictors)
        predictor_sets = {
            str(name): check_modelled("predictors", names) for name, names in predictors.items()
        }
    elif predictors is not None:
        predictor_sets = dict.fromkeys(columns, check_modelled("predictors", predictors))
    return ImputationRequest(*counts, columns, clusters, common_method, methods, predictor_sets, derived)


def _check_method(option: str, method: object, choices: tuple[str, ...]) -> str:
    """Translate mice's notation for two-level and passive imputation into advice."""
    if isinstance(method, str) and method.lower().startswith(("2l.", "2lonly.")):
        raise ValueError(
            f"{option}={method!r} is a two-level method of mice; remove it and give the column of "
            "clusters as cluster=, which makes every model two-level"
        )
    if isinstance(method, str) and method.startswith("~"):
        raise ValueError(f"{option}={method!r} is a passive method of mice; give the expression in derived=")
    return check_choice(option, method, choices)


def _read_predictor_matrix(matrix: pd.DataFrame) -> dict[str, pd.Index]:
    if len(cluster_columns := matrix.columns[(matrix == _MICE_CLUSTER_CODE).any()]):
        raise ValueError(
            f"predictors= holds mice's code {_MICE_CLUSTER_CODE} for column {cluster_columns[0]!r}; "
            f"set it to 0 and give cluster={cluster_columns[0]!r}"
        )
    if not matrix.isin([0, 1]).all(axis=None):
        raise ValueError(
            "a frame of predictors= holds 1 where its column predicts its row, and else 0; for mice's "
            "codes 2, 3 and 4 give 1 and cluster=, which adds random slopes and cluster means"
        )
    return {name: row.index[row == 1] for name, row in matrix.iterrows()}


def _is_suitable(method: str, variable: Variable) -> bool:
    """Whether a method that is given for the whole frame applies to this column."""
    return {
        "norm": variable.kind == "numeric",
        "logreg": len(variable.levels) == 2,
        "polr": variable.kind == "ordered",
        "polyreg": variable.categorical,
    }.get(method, True)


def _check_suitable(method: str, variable: Variable) -> None:
    if method == "norm" and variable.kind != "numeric":
        raise ValueError(f"method 'norm' draws numbers, but column {variable.name!r} is {variable.kind}")
    if method == "polr" and variable.by_subsets:
        raise ValueError(
            f"method 'polr' needs ordered levels; give column {variable.name!r} an ordered CategoricalDtype"
        )


def _check_names(option: str, names: Iterable[str], data: Datasets) -> frozenset[str]:
    if not isinstance(names, Iterable):
        raise TypeError(f"{option}= takes column names, not {names!r}")
    name_list = [names] if isinstance(names, str) else [str(name) for name in names]
    for name in name_list:
        require_column(name, data.columns)
    return frozenset(name_list)


def _read_columns(data: Datasets, names: list[str]) -> dict[str, Column]:
    columns = {}
    for name in names:
        try:
            variable, values = data.column(name, training=True)
        except TypeError:
            warn_user(
                f"column {name!r} holds values of mixed or unknown types, so it is neither imputed nor used "
                "as a predictor; convert it, or name it in exclude="
            )
        else:
            columns[name] = Column(variable, np.asarray(values))
    return columns
