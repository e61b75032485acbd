"""Puts a model's card into sentences."""

from __future__ import annotations

from typing import TYPE_CHECKING

from histodg._util.progress import counted
from histodg._util.wording import listing
from histodg.targets import MEASURES, mean_defined

if TYPE_CHECKING:
    from histodg.deploy.card import Calibration, ModelCard

MOST_NAMED = 8


def summary(card: ModelCard) -> str:
    """Returns what `fit` prints: what was chosen, how it validated, and the forecast."""
    if card.ensemble == "methods":
        return f"{card.title}: {_method(card)}\n{_held_out(card)}\n{_forecast(card)}"
    value = card.mean_validation(card.metric)
    chosen = f"draw {card.spec.draw}, step {card.step}, validation"
    if card.method.probe:
        chosen = "fitted on all samples, after a validation"
    if card.ensemble:
        chosen = f"an ensemble of {len(card.members)} {card.ensemble}, with mean validation"
    advice = f"That is no estimate for a new site.\n{_forecast(card)}"
    balanced = card.mean_validation("balanced_accuracy")
    if balanced is not None and round(balanced * len(card.spec.data.classes), 6) <= 1:
        advice += (
            " Even in validation, its answers are no better than chance: try more train.steps, "
            "a pretrained train.backbone or train.balance_classes=true."
        )
    return f"{card.title}: {chosen} {MEASURES[card.metric].title} {_text(card, value)}. {advice}"


def facts(card: ModelCard) -> list[tuple[str, str]]:
    """Returns a short model card for people, as headings and sentences."""
    data = card.spec.data
    classes = ", ".join(data.classes)
    if data.positive:
        classes += f"; {data.positive} is positive"
    calibration = "None. The answer is the most probable class."
    if card.calibration:
        calibration = describe_calibration(card.calibration, data.positive, bool(card.class_shares))
    elif card.recalibration:
        answer = "the class whose probability most exceeds its share of the training cohort"
        if card.threshold is not None:
            answer = f"{data.positive} from a probability of {card.threshold:.3g}"
        calibration = f"Set on held-out predictions. The answer is {answer}."
    return [
        ("Method", _method(card)),
        (
            "Training data",
            f"{card.dataset_title}, from {listing(card.spec.training_domains, MOST_NAMED)}.",
        ),
        ("Classes", f"{classes}.") if classes else ("Target", f"{data.target_kind.title()}."),
        ("Input", _input(card)),
        ("Held-out scores", _held_out(card)),
        ("Forecast", _forecast(card)),
        ("Calibration", calibration if classes else "None."),
        ("Use", card.notice),
    ]


def _method(card: ModelCard) -> str:
    if card.ensemble == "methods":
        methods = listing((member.spec.method for member in card.members), MOST_NAMED)
        return f"A blend of {methods}, trained on all samples."
    method = card.spec.method
    if card.takes_pixels:
        method += f" with the backbone {card.backbone}"
    if card.ensemble:
        method += f", as an ensemble of {len(card.members)} {card.ensemble}"
    return f"{method}."


def _input(card: ModelCard) -> str:
    if card.bags and not card.bags.holds_encoder:
        encoder = card.bags.encoder or "the encoder of its training files"
        text = f"A slide's features, {card.bags.width:,} wide, from {encoder}"
        if card.bags.tile_microns:
            text += f", of tiles {card.bags.tile_microns:g} µm wide"
        return f"{text}."
    scale = f"at {card.microns / card.size:.3g} µm/px" if card.microns else "of unknown scale"
    return f"{'Slides, as tiles' if card.bags else 'Patches'} of {card.size} px, {scale}."


def _held_out(card: ModelCard) -> str:
    if card.held_out is None:
        return "None: no run with these settings had held a domain out when it was fitted."
    by_domain = {name: scores[card.metric] for name, scores in card.held_out.scores.items()}
    listed = listing(
        (f"{name} {_text(card, v)}" for name, v in by_domain.items() if v is not None),
        MOST_NAMED,
    )
    summary, value = "Overall", card.held_out.overall
    if value is None:
        summary, value = "Mean", mean_defined(by_domain.values())
    what = "single uncalibrated networks that were trained the same way"
    if card.ensemble == "methods":
        what = "blends that were made"
    return (
        f"{summary} {MEASURES[card.metric].title} {_text(card, value)} "
        f"({listed}), of {what} without "
        f"that {'domain' if card.spec.tests_new_sites else 'fold'}, "
        f"over {counted(card.held_out.trials, 'trial')}."
    )


def _forecast(card: ModelCard) -> str:
    if card.held_out and card.held_out.forecast:
        return card.held_out.forecast.sentences("this model")
    if not card.spec.tests_new_sites:
        return "There is no forecast for a new site, as the study tested none."
    if card.held_out is None:
        return "There is no forecast for a new site. Sweep with these settings, and fit again."
    return "There is no forecast for a new site, which needs predictions on three held-out sites."


def _text(card: ModelCard, value: float | None) -> str:
    return "undefined" if value is None else MEASURES[card.metric].unit.text(value)


def describe_calibration(local: Calibration, positive: str | None, by_shares: bool = False) -> str:
    """Returns the sentences for the model card. `positive` is the model's positive class."""
    cases = counted(local.patients, "patient") if local.patients else "unknown patients"
    text = f"Temperature {local.temperature:.3g}, fitted on {cases} of {', '.join(local.domains)}."
    if by_shares:
        return f"{text} The answers are the blend's, as they were."
    if local.threshold is None:
        return f"{text} The answer is the most probable class."
    text += f" The answer is {positive} from a probability of {local.threshold:.4g}."
    if local.sensitivity is None:
        return text
    if local.sensitivity_interval is None:
        return (
            f"{text} That aimed at a sensitivity of {local.sensitivity:.1%} without counting "
            "patients, so new patients may fall well short of it. Calibrate it again."
        )
    low, high = local.sensitivity_interval
    return (
        f"{text} With 95% confidence, its sensitivity on new patients there is at least "
        f"{local.sensitivity:.1%} (90% interval {100 * low:.1f} to {100 * high:.1f}, from "
        f"{local.positive_patients:,} patients with {positive}). On patients left out, its "
        f"specificity was {local.specificity:.1%}."
    )
