"""Checks that protocols and covariates are independent of what an analysis tests."""

from collections.abc import Mapping

import numpy as np
lazy from scipy import stats

from segment.analysis.participants import average_by_group, encode_values, find_first_rows
from segment.analysis.significance import ALPHA
from segment.analysis.study import HARMONIZED, Study
from segment.errors import Flag
from segment.image.volume import Array

# The correlation ratio or Cramér's V from which adjusting for a covariate removes a noticeable
# part of the effect. A protocol is flagged at any strength, since nothing adjusts for it.
MIN_COVARIATE_STRENGTH = 0.2


def flag_protocol_confounding(study: Study, targets: Mapping[str, Array]) -> list[Flag]:
    """Return `protocol_confounded` if the acquisition is associated with one of `targets`.

    Parameters
    ----------
    study
    targets
        By column name, each row's value of a label, an outcome or a time. Floats are numbers, and
        anything else is categorical.
    """
    columns = {name: values for name, values in study.acquisition.items() if name != HARMONIZED}
    if "protocol" in columns and "contrast" not in columns:  # a protocol starts with its contrast
        columns["contrast"] = np.strings.partition(columns["protocol"], " ")[0]
    handled = {name.lower() for name in (*study.covariates, *study.variables)} & {"site", "scanner"}
    findings = []
    for target_name, target in targets.items():
        for name, values in columns.items():
            if name in (target_name.lower(), *handled):
                continue
            rows = values != ""
            strength, p = measure_association(
                values[rows], target[rows], study.participant_index[rows]
            )
            if p < ALPHA or (np.isclose(strength, 1) and target.dtype.kind != "f"):
                findings.append(f"{name} differs with {target_name} ({_describe(strength, p)})")
    message = (
        f"The scans were not acquired and measured alike: {'; '.join(findings)}. Any effect may "
        "come from the protocol and not from the participants. Select one protocol with --where, "
        "or adjust for it if every protocol covers every group."
    )
    return [Flag("protocol_confounded", message)] if findings else []


def flag_covariate_confounding(study: Study, label: str, consequence: str) -> list[Flag]:
    """Return a `confounded` flag for each covariate that differs between the classes."""
    flags = []
    for name, values in study.covariates.items():
        strength, p = measure_association(study.classes, values, study.participant_index)
        if p < ALPHA and strength >= MIN_COVARIATE_STRENGTH:
            message = f"{name} is confounded with {label} ({_describe(strength, p)}). {consequence}"
            flags.append(Flag("confounded", message))
    return flags


def flag_harmonized_input(study: Study, consequence: str) -> list[Flag]:
    """Return `harmonized_input` if the table was written by `harmonize`."""
    if HARMONIZED not in study.acquisition:
        return []
    return [Flag("harmonized_input", f"The table was adjusted by harmonize. {consequence}")]


def measure_association(
    categories: Array, values: Array, participant_index: Array
) -> tuple[float, float]:
    """Test whether `values` differ between `categories`, counting repeated scans once.

    Parameters
    ----------
    categories, values, participant_index : (row_count,)
        Float `values` are tested by one-way ANOVA, and others by the chi-squared test.

    Returns
    -------
    strength : float
        The correlation ratio or Cramér's V, from 0 to 1.
    p : float
    """
    categories = encode_values(categories)
    if not categories.any() or (values == values[0]).all():
        return 0.0, 1.0
    category_count = categories.max() + 1
    observation = encode_values(participant_index * category_count + categories)
    if values.dtype.kind != "f":
        values = encode_values(values)
        rows = find_first_rows(observation * (values.max() + 1) + values)
        counts = stats.contingency.crosstab(categories[rows], values[rows]).count
        return stats.contingency.association(counts), stats.chi2_contingency(counts).pvalue
    means = average_by_group(values, observation)
    categories = categories[find_first_rows(observation)]
    if len(means) == category_count or np.allclose(means, means[0], rtol=1e-12, atol=0):
        return 0.0, 1.0
    explained = average_by_group(means, categories)[categories].var() / means.var()
    p = stats.beta.sf(explained, (category_count - 1) / 2, (len(means) - category_count) / 2)
    return float(np.sqrt(explained)), float(p)


def _describe(strength: float, p: float) -> str:
    return f"association {strength:.2f} of 1, p = {p:.1g}"
