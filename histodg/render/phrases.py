"""An estimate and its interval, as a sentence gives them."""

from histodg.analysis.intervals import LEVEL, Estimate
from histodg.render.table import points


def interval_of(estimate: Estimate, *, named: bool = True) -> str:
    if estimate.on_these_domains is None:
        return "no interval"
    low, high = (f"{100 * end:z.1f}" for end in estimate.on_these_domains)
    return f"{LEVEL:.0%} interval {low} to {high}" if named else f"{low} to {high}"


def points_from(estimate: Estimate, other: str) -> str:
    def away(difference: float) -> str:
        return f"{100 * abs(difference):.1f} {'below' if difference < 0 else 'above'}"

    amount, side = away(estimate.mean).split()
    interval = interval_of(estimate)
    if side == "below" and (ends := estimate.on_these_domains):
        interval = f"{LEVEL:.0%} interval {away(ends[0])} to {away(ends[1])}"
    return f"{amount} points {side} {other} ({interval})"


def briefly(name: str, estimate: Estimate) -> str:
    return f"{name} ({points(estimate.mean)}; {interval_of(estimate, named=False)})"
