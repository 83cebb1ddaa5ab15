"""The tables of coefficients in the summary of a model-based or GLMM tree."""

import numpy as np

from jaxtree.data.number_format import format_p_value, format_quantity
from jaxtree.inference.estimates import NodeIntervals
from jaxtree.inference.model_estimates import ModelEstimates
from jaxtree.inference.report import describe_missing_values
from jaxtree.mixed.summary import align_rows, format_numbers
from jaxtree.tree.display_names import DisplayNames
from jaxtree.tree.rules import describe_leaves


def write_leaf_summaries(estimates: ModelEstimates) -> list[str]:
    """Return the lines with each leaf's rule and coefficients, and the notes that explain them."""
    tree = estimates.tree
    intervals = estimates.compute_available_intervals()
    rules = describe_leaves(tree._nodes, tree._model.predictors, DisplayNames())
    lines = []
    for leaf, rule in zip(estimates.leaves.tolist(), rules, strict=True):
        lines += ["", f"[{leaf + 1}] {rule}: {tree._model.format_size(estimates.sizes[leaf])}"]
        lines += _format_coefficients(estimates, intervals, leaf)
    return [*lines, "", *describe_missing_values(tree, DisplayNames()), *_explain_intervals(estimates)]


def _format_coefficients(estimates: ModelEstimates, intervals: NodeIntervals, leaf: int) -> list[str]:
    terms = np.flatnonzero(~np.isnan(intervals.estimate[leaf]))
    omitted = [term for index, term in enumerate(estimates.terms) if index not in terms]
    notes = [f"Not estimable: {', '.join(omitted)}"] * bool(omitted)
    if not len(terms):
        return notes
    values = {"Estimate": intervals.estimate, "Std. Error": estimates.get_standard_errors()}
    is_calibrated = estimates.tree._calibration is not None
    if is_calibrated:
        values |= {"2.5 %": intervals.lower, "97.5 %": intervals.upper}
    cells = format_numbers(np.concatenate([array[leaf, terms] for array in values.values()]))
    columns = {"": [estimates.terms[term] for term in terms]}
    columns |= zip(values, np.reshape(cells, (len(values), -1)).tolist(), strict=True)
    if is_calibrated:
        columns["p-value"] = [_format_p_value(p_value) for p_value in intervals.p_value[leaf, terms]]
    return align_rows([list(columns), *zip(*columns.values(), strict=True)], 1) + notes


def _format_p_value(p_value: float) -> str:
    if 0.001 <= p_value <= 0.999:
        return format_p_value(p_value, prefix=False)
    return "<2e-16" if p_value < 2e-16 else f"{p_value:.3g}"


def _explain_intervals(estimates: ModelEstimates) -> list[str]:
    calibration = estimates.tree._calibration
    if calibration and not calibration.resample_count:
        return []
    lines = ["Standard errors are conditional on the tree: they ignore the search for the splits."]
    if not calibration:
        return [*lines, "For intervals and p-values, fit the tree again; it was saved with none."]
    units = f"the clusters of {calibration.cluster}" if calibration.cluster else "the rows"
    resamples = format_quantity(calibration.resample_count, "bootstrap resample")
    return [*lines, f"Intervals and p-values allow for it, by {resamples} of {units}."]
