"""A mixed model's linear predictor on any rows."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from jaxtree.data.arguments import check_choice
from jaxtree.data.batch import Datasets
from jaxtree.data.columns import warn_of_new_levels
from jaxtree.formula.evaluation import evaluate
from jaxtree.formula.model_matrix import Regressor, build_regressors
from jaxtree.formula.terms import Term
from jaxtree.mixed.design import Design
from jaxtree.ops.segments import get_segment_ids
from jaxtree.runtime.batching import call_in_batches
from jaxtree.runtime.execution import select_execution
from jaxtree.runtime.jax_config import compute_scope
from jaxtree.stats.families import Family, compute_means

type RandomTerms = bool | str | list[str] | tuple[str, ...]  # all, none, or these grouping factors


class Predictor(NamedTuple):
    fixed: np.ndarray  # with the offset
    z: list[np.ndarray]  # per grouping: (rows, effects)
    codes: list[np.ndarray]  # per grouping: each row's cluster; -1 if it is new or missing

    def with_effects(self, effects: Sequence[np.ndarray], part: np.ndarray | int) -> np.ndarray:
        """Add `effects` (parts, clusters, effects), whose last cluster stands for new ones."""
        eta = self.fixed
        for modes, z, codes in zip(effects, self.z, self.codes, strict=True):
            eta = eta + np.einsum("re,re->r", modes[part, codes], z)
        return eta

    def restrict_to(self, is_selected: Sequence[bool]) -> "Predictor":
        """Treat the clusters of the groupings that are not selected as new."""
        pairs = zip(self.codes, is_selected, strict=True)
        return self._replace(codes=[codes if keep else np.full_like(codes, -1) for codes, keep in pairs])


def select_groupings(design: Design, random: RandomTerms) -> list[bool]:
    """Return for each grouping whether the argument `random` asks for its effects."""
    names = [grouping.name for grouping in design.groupings]
    if isinstance(random, bool | np.bool_):
        return [bool(random)] * len(names)
    requested = [random] if isinstance(random, str) else random
    if not isinstance(requested, list | tuple):
        raise TypeError(f"random={random!r} must be True, False or a list of the grouping factors {names}")
    if unknown := [name for name in requested if name not in names]:
        raise ValueError(f"random={random!r} names {unknown[0]!r}, but the grouping factors are {names}")
    return [name in requested for name in names]


def build_predictor(
    design: Design,
    coefficients: np.ndarray,
    data: Datasets,
    datasets: np.ndarray,
    random: RandomTerms,
    row_models: np.ndarray | None = None,
) -> Predictor:
    """Part i of `data` is coded as dataset `datasets[i]`.

    Row r has `coefficients[row_models[r]]`, or by default its part's.
    """
    lengths = data.lengths
    is_selected = select_groupings(design, random)
    groupings = list(compress(design.groupings, is_selected))
    design.require_matrix_memory(design.formula.fixed, int(lengths.sum()))
    row_models = get_segment_ids(lengths) if row_models is None else row_models
    has_model = np.ones(len(row_models), bool)
    if leaves := design.model.leaves:
        leaf = np.asarray(data.column(leaves.column).values)
        has_model = ~np.isnan(leaf)  # a row that stays at an inner node has no leaf
        row_models = row_models * len(leaves.labels) + np.where(has_model, leaf, 0).astype(int)
        coefficients = design.arrange_by_leaf(coefficients).reshape(-1, len(design.plain_x))
    terms = [*design.formula.fixed, *(term for g in groupings for block in g.blocks for term in block.terms)]
    with compute_scope():
        frame = design.compute_frame(
            dict.fromkeys([*(v for term in terms for v in term), *design.offset_terms]), data, datasets
        )
        groups = [[evaluate(variable, data.column) for variable in g.group] for g in groupings]
        codes = [
            g.clusters.find(values, datasets, lengths) for g, values in zip(groupings, groups, strict=True)
        ]

    for term in frame.keys() & design.codings.keys():
        if unseen := design.codings[term].find_unseen_levels(
            np.asarray(frame[term].values), datasets, lengths
        ):
            warn_of_new_levels(str(term), unseen)

    def code_terms(terms: Sequence[Term]) -> list[np.ndarray]:
        coded: list[Regressor] = build_regressors(terms, frame, design.codings, datasets, lengths)
        return [
            np.ones(lengths.sum()) if regressor.values is None else regressor.values for regressor in coded
        ]

    fixed = sum((frame[term].values for term in design.offset_terms), np.where(has_model, 0.0, np.nan))
    for column, coefficient in zip(code_terms(design.formula.fixed), coefficients.T, strict=True):
        fixed += column * coefficient[row_models]
    z = [
        np.column_stack([column for block in g.blocks for column in code_terms(block.terms)])
        for g in groupings
    ]
    for index, grouping in enumerate(design.groupings):
        if groupings and not is_selected[index]:  # its columns need not be in `data`
            z.insert(index, np.zeros((len(fixed), len(grouping.z))))
            codes.insert(index, np.full(len(fixed), -1))
    return Predictor(np.asarray(fixed), z, codes)


def list_scales(family: Family | None) -> tuple[str, ...]:
    """Return the values that the argument `type` may have."""
    has_probabilities = family is not None and family.name in ("binomial", "ordinal")
    return ("response", "link", *["prob"] * has_probabilities)


def convert_to_scale(eta: np.ndarray, family: Family | None, type: str) -> np.ndarray:
    """The linear predictor as it is, or for `type` "response" or "prob" the mean."""
    if check_choice("type", type, list_scales(family)) == "link" or not family or not len(eta):
        return eta
    if family.name == "ordinal":
        raise ValueError("an ordinal response has no mean; predict with type='prob' or type='link'")
    with select_execution([]).scope():
        return call_in_batches(
            lambda part: compute_means(part, family), 1 << 12 if len(eta) <= 1 << 14 else 1 << 16, eta
        )
