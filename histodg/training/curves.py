"""Writes a run's curves as TensorBoard's event files, while it trains."""

import shutil
import time
from pathlib import Path

from histodg.runs.record import Checkpoint
from histodg.runs.spec import RunSpec
from histodg.workspace import Workspace

EVENTS_FILE = "events.out.tfevents.0.histodg"


class CurveWriter:
    """Appends each checkpoint's training terms and validation scores, and no held-out score."""

    def __init__(self, workspace: Workspace, spec: RunSpec) -> None:
        # Runs of one name may differ in their settings.
        self.folder: Path = workspace.local / "curves" / f"{spec.name}-{spec.key[:6]}"
        self._spec = spec

    def start(self, earlier: list[Checkpoint]) -> None:
        """Begins the file anew, with the checkpoints that a resumed run has kept."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        for checkpoint in earlier:
            self.add(checkpoint)

    def add(self, checkpoint: Checkpoint) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        values: dict[str, float | None] = {f"training/{n}": v for n, v in checkpoint.losses.items()}
        if not self._spec.final_step:  # There the validation samples train too.
            for name in ("loss", *(measure.name for measure in self._spec.data.target.measures)):
                values[f"validation/{name}"] = checkpoint.mean_validation(name)
        event = Event(wall_time=time.time(), step=checkpoint.step)
        for tag, value in values.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        with (self.folder / EVENTS_FILE).open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
