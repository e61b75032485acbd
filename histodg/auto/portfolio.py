"""Lists the methods that `histodg auto` tries, in their order.

The lists follow from the kind of sample and of target alone. docs/figures.md says which data shaped
them.
"""

from dataclasses import dataclass

from histodg.config import Settings
from histodg.dataset import DatasetInfo

DEFAULT_WORK = {"patches": 1.4, "slides": 6.1}
"""This is the work of the default backbone on one image, in billions of multiplications."""
ENCODER_WORK = {
    "resnet18.a1_in1k": 1.8,
    "kaiko-s16": 4.6,
    "lunit-s16": 4.6,
    None: DEFAULT_WORK["slides"],
    "phikon": 17.6,
    "h0-mini": 23.5,
    "uni": 61.6,
    "virchow2": 170,
    "h-optimus-1": 296,
}
"""This is each encoder's work at 224 px. None stands for the default backbone."""
USUAL_ENCODERS = {"patches": ("resnet18.a1_in1k", "kaiko-s16"), "slides": ("kaiko-s16",)}


@dataclass(frozen=True)
class Candidate:
    """Some methods that read the same features, and so are tried together."""

    methods: tuple[str, ...]
    usual: bool = True
    """Whether they are tried when no time is given."""
    embedding: float = 0
    """The time that their features take, as a multiple of that of the study's own backbone."""


def portfolio(info: DatasetInfo, settings: Settings) -> list[Candidate]:
    """Returns the candidates: the study's backbone, other encoders, stain treatments and Robust."""
    probes = ["Probe"]
    if info.kind != "patches" and info.classes:
        probes.append("Probe+Spread+SiteIntercepts" if info.domains[1:] else "Probe+Spread")
    # Balancing would distort a number's scale and a hazard.
    network = "ERM+Balanced" if info.classes else "ERM"
    candidates = [Candidate(tuple(probes)), Candidate((network,))]
    if info.kind == "bags":
        return candidates
    # A user who names a backbone has chosen the encoder.
    if settings.is_unset("train.backbone"):
        candidates += _encoders(
            info.kind, ["Probe"] if info.kind == "patches" else ["Probe", network]
        )
    of_patches = info.kind == "patches"
    if settings.train.standardize != "patch":
        candidates.append(Candidate(("Probe+PerPatch",), usual=of_patches, embedding=1))
    if of_patches:
        candidates += [
            Candidate(("Probe+HEDJitter",), usual=False, embedding=settings.train.views),
            Candidate(("Robust",), usual=False),
        ]
    # A large encoder must not take the time of a method that runs without any minutes.
    return sorted(candidates, key=lambda candidate: not candidate.usual)


def _encoders(kind: str, methods: list[str]) -> list[Candidate]:
    candidates = []
    for encoder, work in ENCODER_WORK.items():
        if kind == "slides" and encoder in (None, "resnet18.a1_in1k"):
            continue  # Each would read every slide again, for features that are no better.
        # On patches the default backbone sees 112 px, and any other would follow it.
        parts = [part for part in (encoder, "224px" if kind == "patches" else None) if part]
        names = tuple("+".join([method, *parts]) for method in methods)
        candidates.append(
            Candidate(names, encoder in USUAL_ENCODERS[kind], work / DEFAULT_WORK[kind])
        )
    return candidates
