"""Trains a rule step by step. This is the one interface that the training loop sees."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from histodg._util.files import seed_from
from histodg._util.progress import say
from histodg.algorithms.base import Algorithm, Loss, Terms, sample_losses
from histodg.algorithms.capture.backbone import CapturedBackbone
from histodg.algorithms.capture.whole_step import CapturedStep
from histodg.algorithms.distributed import CPU, World, pool_batch_norms
from histodg.algorithms.engine import Engine, Step
from histodg.algorithms.optimizer import LossScale
from histodg.algorithms.randomness import RandomSource, seeded
from histodg.hyperparameters import Value
from histodg.models.adapter import Adapter


class Learner:
    """Trains `backbone` and a new head by `rule`, with the same update on any number of ranks.

    Every draw is a function of `seed` and the step, so a checkpoint holds no generator.
    """

    def __init__(
        self,
        rule: type[Algorithm],
        backbone: nn.Module,
        *,
        features: int,
        classes: int,
        domains: int,
        hparams: Mapping[str, Value],
        seed: int,
        world: World,
        random_source: Callable[[int], RandomSource] = RandomSource,
        precision: torch.dtype = torch.float32,
        zero_head: bool = False,
        head_only_steps: int = 0,
        prepare: Callable[..., Tensor] | None = None,
        capture: bool = False,
        loss: Loss = sample_losses,
    ) -> None:
        """Builds the rule's model and its optimizers on the world's device.

        The backbone stays as it is for the first `head_only_steps`, and its weights that need no
        gradient do so for good. The head learns at `hparams["head_lr"]`, if there is one.

        `prepare` turns a training batch into the backbone's input, on the device. With `capture` it
        becomes part of the step's graph, if the rule is capturable.
        """
        self._prepare = prepare
        self._backbone_draws = type(backbone) is not Adapter
        self.world, self.steps = world, 0
        self._seed, self._random_source = seed, random_source
        with seeded(seed_from(seed, "initialization"), CPU):
            self.model = rule(
                backbone, features=features, classes=classes, domains=domains, hparams=hparams
            )
        self.model.target_loss = loss
        if zero_head:
            _zero_last_layer(self.model.head)
        if world.size > 1:
            for module in self.model.image_modules():
                pool_batch_norms(module, world)
        self.model.to(world.device)
        if any(weight.dtype == torch.float64 for weight in backbone.parameters()):
            self.model.double()
        # Gradients of gradients are too small and too noisy for 16 bits.
        self.model.precision = torch.float32 if rule.second_order else precision
        self._scale = LossScale(world.device) if self.model.precision == torch.float16 else None
        own_rates = []
        if "head_lr" in hparams:
            own_rates.append((self.model.head, float(hparams["head_lr"])))
        self._engine = Engine(
            self.model,
            self.model.optimizers(),
            lr=float(hparams["lr"]),
            weight_decay=float(hparams["weight_decay"]),
            world=world,
            scale=self._scale,
            own_rates=own_rates,
        )
        self._frozen = {
            name
            for name, weight in backbone.named_parameters("backbone", remove_duplicate=False)
            if not weight.requires_grad
        }
        self._head_only_steps, self._head_only = head_only_steps, False
        self.model.train()
        self.captured: CapturedStep | CapturedBackbone | None = None
        if capture:
            # Ranks exchange features and gradients within a step, which stays outside graphs.
            whole = rule.capturable and world.size == 1
            self.captured = (
                CapturedStep(self.model, self._engine) if whole else self._captured_backbone()
            )

    def step(self, images: Tensor, labels: Tensor, *draws: Tensor) -> Terms:
        """Makes one update, and returns its terms as detached scalars, equal on every rank.

        `labels` is (D, B), whole, and best left on the host. `images` is (D, b, ...): of each
        domain's batch, the positions `world.share(B)`. `prepare` gets them and the `draws`.
        """
        domains, batch_size = labels.shape[:2]
        expected = (self.model.domains, len(self.world.share(batch_size)))
        if domains != self.model.domains or images.shape[:2] != expected:
            raise ValueError(
                f"Expected {expected[0]} domains and {expected[1]} images of each on this rank, "
                f"but got images {tuple(images.shape)} and labels {tuple(labels.shape)}."
            )
        if not self.model.training:
            self.model.train()
        head_only = self.steps < self._head_only_steps
        if head_only != self._head_only:
            self._head_only = head_only
            self._engine.hold(self.model.backbone.parameters() if self._head_only else ())
            self.release_graphs()
        seed = seed_from(self._seed, "step", self.steps)
        step = Step(self.steps, batch_size, seed, self._random_source(seed), self._engine, labels)
        step.backbone_draws = self._backbone_draws
        inputs, device = (labels, images, *draws), self.world.device
        if isinstance(self.captured, CapturedStep):
            terms = self.captured(self._update, step, inputs)
        else:
            step.backbone_pass = self.captured
            with seeded(seed, device):
                terms = self._update(step, [t.to(device, non_blocking=True) for t in inputs])
        if self.captured and self.captured.failure:
            self._fall_back(self.captured.failure)
        self.steps += 1
        return terms

    def release_graphs(self) -> None:
        """Frees the memory of what was captured. Further steps capture it again."""
        if self.captured:
            self.captured.forget()

    def _update(self, step: Step, inputs: Sequence[Tensor]) -> Terms:
        labels, samples, *draws = inputs
        images = self._prepare(samples, *draws) if self._prepare else samples
        kernels = sdpa_kernel(SDPBackend.MATH) if self.model.second_order else nullcontext()
        with self.model.taking(step), kernels:
            terms = self.model.update(images, labels)
        return {name: value.detach() for name, value in terms.items()}

    def _captured_backbone(self) -> CapturedBackbone | None:
        """Returns a stand-in that replays the backbone, or None where that would be wrong.

        A graph has no second derivative, and a backbone in training mode may keep statistics.
        """
        if self.model.second_order or self.model.backbone.training:
            return None
        return CapturedBackbone(self.model.backbone, self.model.precision)

    def _fall_back(self, failure: str) -> None:
        """Goes from capturing the step to capturing the backbone, or from that to neither."""
        if isinstance(self.captured, CapturedStep):
            failed, self.captured = "step", self._captured_backbone()
        else:
            failed, self.captured = "backbone", None
        how = "with the backbone alone captured" if self.captured else "without capture"
        say(
            f"train.capture: {type(self.model).__name__}'s {failed} cannot be captured, "
            f"because {failure}. The run goes on {how}."
        )

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """Returns the logits for one group of images from one domain. Other ranks take no part."""
        if self.model.training:
            self.model.eval()
        logits: Tensor = self.model(images)
        return logits

    def trained_weights(self) -> dict[str, Tensor]:
        """Returns the model's own tensors, not copies, without the backbone's frozen weights."""
        return {n: t for n, t in self.model.state_dict().items() if n not in self._frozen}

    def load_trained_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Loads what `trained_weights` returned, or the model's whole state."""
        frozen = {n: t for n, t in self.model.state_dict().items() if n in self._frozen}
        self.model.load_state_dict({**frozen, **weights})

    def state_dict(self) -> dict[str, Any]:
        """Returns all that resuming needs. As in PyTorch, the tensors are not copies."""
        return {
            "steps": self.steps,
            "model": self.trained_weights(),
            "optimizers": self._engine.state_dict(),
            "loss_scale": self._scale and self._scale.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.load_trained_weights(state["model"])
        self._engine.load_state_dict(state["optimizers"])
        self.steps = state["steps"]
        self.release_graphs()
        if self._scale and state.get("loss_scale"):
            self._scale.load_state_dict(state["loss_scale"])


def _zero_last_layer(head: nn.Module) -> None:
    """Zeroes only the head's last layer, since several layers would never learn from all zeros."""
    layers = [module for module in head.modules() if list(module.parameters(recurse=False))]
    for weight in layers[-1].parameters(recurse=False):
        nn.init.zeros_(weight)
