"""An estimate and its interval, as a sentence gives them."""

from histodg.analysis.intervals import LEVEL, Estimate
from histodg.analysis.summaries import Scale


def interval_of(estimate: Estimate, scale: Scale, *, named: bool = True) -> str:
    if estimate.on_these_domains is None:
        return "no interval"
    low, high = map(scale.lead, estimate.on_these_domains)
    return f"{LEVEL:.0%} interval {low} to {high}" if named else f"{low} to {high}"


def points_from(estimate: Estimate, scale: Scale, other: str) -> str:
    """Says how far an estimate lies from another's score, as in "2.1 points above ERM (…)"."""
    is_score = scale.measure.higher_is_better
    ahead, behind = ("above", "below") if is_score else ("better", "worse")

    def side(difference: float) -> str:
        return behind if difference < 0 else ahead

    interval = interval_of(estimate, scale)
    if estimate.mean < 0 and (ends := estimate.on_these_domains):
        low, high = (f"{scale.lead(abs(end))} {side(end)}" for end in ends)
        interval = f"{LEVEL:.0%} interval {low} to {high}"
    than = "" if is_score else " than"
    return f"{scale.amount(abs(estimate.mean))} {side(estimate.mean)}{than} {other} ({interval})"


def briefly(name: str, estimate: Estimate, scale: Scale) -> str:
    return f"{name} ({scale.signed(estimate.mean)}; {interval_of(estimate, scale, named=False)})"
