"""What to tell the user when memory runs out."""

from histodg._util.memory import advising as advising
from histodg.config import TrainSettings

FOR_THE_HOST = (
    "If so, lower train.cache_gb, train.loader_workers or hparams.batch_size, run fewer workers, "
    "or on a CPU set train.checkpoint_activations."
)


def embedding_advice(train: TrainSettings) -> str:
    return _one_of([*_for_the_machine(train), *_for_the_backbone(train)])


def training_advice(train: TrainSettings, *, on_bags: bool) -> str:
    """Advises how a run could use less memory, leaving out what is set or has no bearing."""
    if on_bags or train.frozen:
        smaller = ["a lower train.bag_size"] if on_bags else []
        return _one_of([*_for_the_machine(train), *smaller, "a lower hparams.batch_size"])
    in_steps = []
    if not train.checkpoint_activations:
        in_steps.append("train.checkpoint_activations: true")
    if train.capture is True:
        in_steps.append("train.capture: false")
    in_steps += [
        "more GPUs in train.processes",
        "a lower hparams.batch_size",
        "LoRA",
        "train.frozen: true",
    ]
    return (
        f"{_one_of([*_for_the_machine(train), *_for_the_backbone(train)])} "
        f"In a training step, so does any of these: {'; '.join(in_steps)}."
    )


def _for_the_machine(train: TrainSettings) -> list[str]:
    remedies = []
    if train.runs_per_gpu > 1:
        remedies.append("a lower train.runs_per_gpu")
    if train.cache_gb != 0:
        remedies.append("a lower train.cache_gb")
    return remedies


def _for_the_backbone(train: TrainSettings) -> list[str]:
    remedies = ["train.precision: auto"] if train.precision == "float32" else []
    return [*remedies, "a lower train.input_size", "a smaller train.backbone"]


def _one_of(remedies: list[str]) -> str:
    return f"Any of these helps: {'; '.join(remedies)}."
