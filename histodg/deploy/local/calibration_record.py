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
    patients: int
    domains: list[str]

    def describe(self, positive: str | None) -> str:
        """Returns the sentences for the model card. `positive` is the model's positive class."""
        text = (
            f"Temperature {self.temperature:.3g}, fitted on {counted(self.patients, 'patient')} "
            f"of {', '.join(self.domains)}."
        )
        if self.threshold is None:
            return text
        target = f", for a sensitivity of {self.sensitivity:.1%}" if self.sensitivity else ""
        return (
            f"{text} The answer is {positive} from a probability of {self.threshold:.4g}{target}."
        )
