"""The three ways to pick one draw and checkpoint for a held-out domain and trial."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from histodg.analysis.recalibration import Recalibration
from histodg.config import Metric, Selection
from histodg.runs.record import Checkpoint, Part, RunRecord, Scores
from histodg.targets import MEASURES, mean_defined


@dataclass(frozen=True)
class Selector:
    """A rule of model selection, and the measure that it goes by."""

    selection: Selection = "training-domain"
    metric: Metric = "f1"
    part: Part = "all"
    ties_to_last_draw: bool = False
    """Whether to break ties as DomainBed does. In a run, the earliest checkpoint always wins."""

    @property
    def reported_part(self) -> Part:
        """The oracle has seen the 20%, so it is never scored on it."""
        return "in" if self.selection == "oracle" else self.part


@dataclass(frozen=True)
class Pick:
    """A selected checkpoint, and the samples that it is scored on."""

    record: RunRecord
    checkpoint: Checkpoint
    domain: str
    part: Part
    members: tuple["Pick", ...] = ()
    """An ensemble's members. The fields above then only say which samples it is scored on."""
    recalibration: Recalibration | None = None
    """This adjusts the mean probabilities of a blend's members."""

    @property
    def scores(self) -> Scores:
        """The recorded scores. `Results.score` also gives the measures that a record lacks."""
        return self.checkpoint.held_out[self.domain][self.part]


def select(runs: Sequence[RunRecord], domain: str, selector: Selector) -> Pick | None:
    """Picks the best of one method's and trial's runs that hold `domain` out.

    A checkpoint whose criterion is undefined is picked only if that of every other is too.
    """
    shown = [run for run in runs if not run.spec.serves_selection_only]
    shown.sort(key=lambda run: run.spec.draw, reverse=selector.ties_to_last_draw)
    candidates = [
        (MEASURES[selector.metric].merit(criterion), run, checkpoint)
        for run in shown
        for checkpoint, criterion in _criteria(run, runs, domain, selector)
    ]
    if not candidates:
        return None
    _, run, checkpoint = max(candidates, key=lambda candidate: candidate[0])
    return Pick(run, checkpoint, domain, selector.reported_part)


def _criteria(
    run: RunRecord, runs: Sequence[RunRecord], domain: str, selector: Selector
) -> Iterator[tuple[Checkpoint, float | None]]:
    checkpoints = run.checkpoints[-1:] if selector.selection == "oracle" else run.checkpoints
    scored = [c for c in checkpoints if selector.reported_part in c.held_out.get(domain, ())]
    if selector.selection == "training-domain":
        yield from ((c, c.mean_validation(selector.metric)) for c in scored)
    elif selector.selection == "oracle":
        # A diverged run never reached the last checkpoint.
        for checkpoint in scored if run.status == "finished" else ():
            if own := checkpoint.held_out[domain].get("out"):
                yield checkpoint, own.of(selector.metric)
    else:
        elsewhere = {
            (other, checkpoint.step): parts[selector.part].of(selector.metric)
            for pair in runs
            if pair.spec.serves_selection_only and pair.spec.draw == run.spec.draw
            for checkpoint in pair.checkpoints
            for other, parts in checkpoint.held_out.items()
            if selector.part in parts
        }
        others = run.spec.training_domains
        for checkpoint in scored:
            if all((other, checkpoint.step) in elsewhere for other in others):
                yield checkpoint, mean_defined(elsewhere[d, checkpoint.step] for d in others)
