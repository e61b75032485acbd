"""What a model's card holds of its calibration."""

from pydantic import BaseModel

from histodg._util.progress import counted


class Calibration(BaseModel):
    """A temperature and a threshold, fitted on one site's cases. It names none of them."""

    temperature: float
    threshold: float | None
    """The least probability, after the temperature, that is called positive. Only two classes."""
    sensitivity: float | None
    """The target that the threshold was set for."""
    patients: int | None
    """None if the cases' patients were unknown."""
    domains: list[str]
    positive_patients: int | None = None
    """How many patients a target sensitivity rests on."""
    sensitivity_interval: tuple[float, float] | None = None
    """The 90% interval of the sensitivity on new patients. Its low end reaches the target."""
    specificity: float | None = None
    """What the target costs, by cross-validation."""

    def describe(self, positive: str | None) -> str:
        """Returns the sentences for the model card. `positive` is the model's positive class."""
        cases = counted(self.patients, "patient") if self.patients else "unknown patients"
        text = (
            f"Temperature {self.temperature:.3g}, fitted on {cases} of {', '.join(self.domains)}."
        )
        if self.threshold is None:
            return f"{text} The answer is the most probable class."
        text += f" The answer is {positive} from a probability of {self.threshold:.4g}."
        if self.sensitivity is None:
            return text
        if self.sensitivity_interval is None:
            return (
                f"{text} That aimed at a sensitivity of {self.sensitivity:.1%} without counting "
                "patients, so new patients may fall well short of it. Calibrate it again."
            )
        low, high = self.sensitivity_interval
        return (
            f"{text} With 95% confidence, its sensitivity on new patients there is at least "
            f"{self.sensitivity:.1%} (90% interval {100 * low:.1f} to {100 * high:.1f}, from "
            f"{self.positive_patients:,} patients with {positive}). On patients left out, its "
            f"specificity was {self.specificity:.1%}."
        )
