"""One sentence for each kind of study: what was found, and how far it holds."""

import math
from collections.abc import Sequence

from segment.analysis.significance import ALPHA
from segment.errors import Flag
from segment.report.page import format_significant
from segment.report.style import format_feature, get_display_unit
lazy from segment.analysis.associate import Associations
lazy from segment.analysis.evaluate import Evaluation
lazy from segment.analysis.groups import GroupDifferences

PROTOCOL_CONFOUNDED = "protocol_confounded"
CHANCE_AUC = 0.5


def describe_differences(result: GroupDifferences) -> str:
    """State how many measures differ between the groups, and the strongest difference."""
    tested = [d for d in result.differences if not math.isnan(d.p)]
    significant = [d for d in tested if d.p_adjusted < ALPHA]
    measure_count, significant_count = (len({d.feature for d in x}) for x in (tested, significant))
    quantity = " in rate of change" * (result.design == "longitudinal")
    groups = " or ".join(dict.fromkeys(d.group for d in significant or tested))
    scope = (
        f"{quantity} between {groups} and {result.reference} {_describe_test(result.covariates)}"
    )
    if not significant:
        text = (
            f"None of {_format_count(measure_count)} differs{scope}, which does not exclude "
            "differences within the confidence intervals"
        )
        return _qualify_sentence(text, result.flags)
    top = min(significant, key=lambda d: (d.p, -abs(d.effect_size)))
    factor, unit = get_display_unit(top.unit)
    size, low, high = (
        format_significant(factor * x) for x in (top.difference, top.ci_low, top.ci_high)
    )
    text = (
        f"{significant_count} of {_format_count(measure_count)} "
        f"{'differs' if significant_count == 1 else 'differ'}{scope}, most clearly "
        f"{format_feature(top.region, top.tissue)}: {'higher' if top.difference > 0 else 'lower'} "
        f"in {top.group}, a difference of {f'{size} {unit}'.strip()} (95% CI {low} to {high})"
    )
    return _qualify_sentence(text, result.flags)


def describe_associations(result: Associations) -> str:
    """State how many measures are associated with the outcome, and the strongest association."""
    tested = [a for a in result.associations if not math.isnan(a.p)]
    significant = [a for a in tested if a.p_adjusted < ALPHA]
    scope = f"associated with {result.outcome} {_describe_test(result.covariates)}"
    if not significant:
        text = (
            f"None of {_format_count(len(tested))} is {scope}, which does not exclude "
            "associations within the confidence intervals"
        )
        return _qualify_sentence(text, result.flags)
    top = min(significant, key=lambda a: (a.p, -abs(a.partial_r)))
    text = (
        f"{len(significant)} of {_format_count(len(tested))} "
        f"{'is' if len(significant) == 1 else 'are'} {scope}, most clearly "
        f"{format_feature(top.region, top.tissue)}: partial r = {top.partial_r:+.2f} (95% CI "
        f"{top.partial_r_low:+.2f} to {top.partial_r_high:+.2f}) in {top.n} participants"
    )
    return _qualify_sentence(text, result.flags)


def describe_evaluation(evaluation: Evaluation) -> str:
    """State whether the classifier is better than chance, and than its baselines."""
    low, high = evaluation.auc_interval
    p = evaluation.permutation_p
    is_above_chance = low > CHANCE_AUC and not p > ALPHA  # p is NaN without permutations
    text = (
        f"In {sum(evaluation.people.values())} held-out participants, the classifier "
        f"{'predicts' if is_above_chance else 'is not shown to predict'} {evaluation.label} "
        f"better than chance (AUC {evaluation.auc:.2f}, 95% CI {low:.2f} to {high:.2f})"
    )
    if is_above_chance and evaluation.baselines:
        unbeaten = [b for b in evaluation.baselines.values() if not b.auc_gain_interval[0] > 0]
        if best := max(unbeaten, key=lambda baseline: baseline.auc, default=None):
            text += (
                f", but not clearly better than a baseline ({best.description}, AUC {best.auc:.2f})"
            )
        else:
            text += ", and better than every baseline"
    if is_above_chance and not evaluation.holdout:
        text += "; it has not been tested on a held-out site"
    return _qualify_sentence(text, evaluation.flags)


def _format_count(measure_count: int) -> str:
    return f"{measure_count} measure{'s' * (measure_count != 1)}"


def _describe_test(covariates: Sequence[str]) -> str:
    adjustment = f"controlling for {', '.join(covariates)}" if covariates else "no covariates"
    return f"(Holm-adjusted p < {ALPHA}, {adjustment})"


def _qualify_sentence(text: str, flags: Sequence[Flag]) -> str:
    if any(flag.code == PROTOCOL_CONFOUNDED for flag in flags):
        return f"Confounded by protocol, so not evidence of biology: {text[0].lower()}{text[1:]}."
    return text + ", subject to the flags above" * bool(flags) + "."
