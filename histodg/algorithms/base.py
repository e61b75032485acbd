"""Defines the base class of update rules, and the helpers that a rule may call.

Shapes: D training domains, B samples from each, F features and K classes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType, SimpleNamespace
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from histodg._util.files import seed_from
from histodg._util.registry import Registry
from histodg.algorithms.capture.graph import NotCapturable
from histodg.algorithms.engine import Adam, Gradients, Question, Step
from histodg.algorithms.precision import features_in
from histodg.algorithms.randomness import RandomSource, seeded
from histodg.errors import UserError
from histodg.hyperparameters import Hyperparameter, Space, Value

Terms = dict[str, Tensor]
"""These are the scalars that a step logs. The one named "loss" is what the rule minimizes."""


Loss = Callable[[Tensor, Tensor], Tensor]
"""A loss takes the head's outputs and the labels, and returns one value for each sample."""


def space(**hyperparameters: Hyperparameter) -> Space:
    """Returns a rule's hyper-parameters, read-only because its subclasses share them."""
    return MappingProxyType(hyperparameters)


def take(rows: Tensor, indices: list[int]) -> Tensor:
    """Returns `rows[indices]` without making the host wait for a GPU."""
    return rows[torch.tensor(indices).to(rows.device, non_blocking=True)]


def sample_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns each sample's cross-entropy, in the shape of `labels`."""
    losses = functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
    return losses.view(labels.shape)


def one_hot(labels: Tensor, logits: Tensor) -> Tensor:
    """Returns the labels as one-hot vectors, with the width and the type of `logits`."""
    is_label = labels.unsqueeze(-1) == torch.arange(logits.shape[-1], device=labels.device)
    return is_label.to(logits.dtype)


def residuals(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns the derivative of each sample's cross-entropy with respect to its logits."""
    return logits.softmax(-1) - one_hot(labels, logits)


@dataclass(frozen=True)
class Outputs:
    """Holds the result of one pass over a whole batch, however many processes shared the work.

    There are D training domains of B samples, F features and K classes. `features` is (D, B, F),
    `logits` is (D, B, K), and `labels` is (D, B).
    """

    features: Tensor  # (D, B, F)
    logits: Tensor  # (D, B, K)
    labels: Tensor  # (D, B)
    loss: Loss = sample_losses
    """This computes each sample's loss from `logits` and `labels`."""

    @cached_property
    def losses(self) -> Tensor:
        """Returns each sample's loss, which for classes is the cross-entropy: (D, B)."""
        return self.loss(self.logits, self.labels)

    @cached_property
    def risks(self) -> Tensor:
        """Returns each domain's risk, which is its mean loss, with shape (D,)."""
        return self.losses.mean(1)

    @cached_property
    def risk(self) -> Tensor:
        """Returns the mean of the domains' risks."""
        return self.risks.mean()

    def penalized(self, weight: float | Tensor, penalty: Tensor) -> Terms:
        """Returns the terms of the loss `risk + weight · penalty`, for `objective` to return."""
        return {"loss": self.risk + weight * penalty, "risk": self.risk, "penalty": penalty}


class Algorithm(nn.Module):
    """An Algorithm is an update rule together with the network that it trains.

    Most rules override only `objective`, which turns one pass over a batch into a loss. Override
    `update` instead if a step needs several passes or several optimizers.

    A rule finds its network in `self.backbone` and `self.head`, and its hyper-parameters in
    `self.hp`. `self.width`, `self.classes` and `self.domains` count the features, the classes and
    the training domains. In shapes these are F, K and D, and B is the number of samples from each
    domain.

    Keep any state that lasts between steps in parameters or buffers, since checkpoints hold nothing
    else. On bags, only `features` and `outputs` can read `images`, so a rule that changes its input
    must set `needs_pixels`.
    """

    hyperparameters: ClassVar[Space] = space()
    """This maps the name of each of the rule's own hyper-parameters to its default and range."""
    family: ClassVar[str] = "plug-in"
    """This names the group under which the rule is listed."""
    paper: ClassVar[str] = ""
    """This cites the paper that the rule comes from, as in "Sun 2016"."""
    version: ClassVar[int] = 1
    """A built-in rule raises this when its results change, so that old runs are not reused.

    A plug-in need not set it, because its code is hashed.
    """
    uses_test_batches: ClassVar[bool] = False
    """Set this if a sample's prediction depends on the other samples of its batch."""
    needs_pixels: ClassVar[bool] = False
    """Set this if the rule needs images, and so cannot train on stored features."""
    needs_two_domains: ClassVar[bool] = False
    """Set this if the rule compares training domains, and so needs at least two."""
    needs_classes: ClassVar[bool] = True
    """Set this to False if the rule also works for grades, numbers and survival.

    Such a rule treats neither labels as class numbers nor logits as class scores, and takes its
    losses from `Outputs` or from `self.target_loss`. The flag is not inherited, so a subclass must
    set it to False again.
    """
    second_order: ClassVar[bool] = False
    """Set this if the rule calls `differentiable_gradient`.

    The rule then runs in float32, uncompiled and without fused attention, which has no second
    derivative.
    """
    capturable: ClassVar[bool] = False
    """Set this if a step may be replayed as a CUDA graph, without running the rule's Python.

    Such a rule changes its buffers in place, keeps no other state, and never reads a tensor's
    value. It calls `step_is`, and does not use `t`, `random` or `label_list`. The flag is not
    inherited, so a subclass must set it again.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.capturable = vars(cls).get("capturable", False)
        cls.needs_classes = vars(cls).get("needs_classes", True)

    def __init__(
        self,
        backbone: nn.Module,
        *,
        features: int,
        classes: int,
        domains: int,
        hparams: Mapping[str, Value],
    ) -> None:
        """Sets up the backbone and a linear head, and then calls `build`, which rules override."""
        super().__init__()
        self.width, self.classes, self.domains = features, classes, domains
        self.hp = SimpleNamespace(**hparams)
        self.backbone = backbone
        self.head = nn.Linear(features, classes)
        self._step: Step | None = None
        self.precision = torch.float32
        self.target_loss: Loss = sample_losses
        self.build()

    # What a rule overrides.

    def build(self) -> None:
        """Creates the rule's own modules and buffers. Override this in place of `__init__`."""

    def optimizers(self) -> Mapping[str, Adam]:
        """Returns the rule's optimizers by name.

        The default is one Adam, named "main", over every trainable parameter. `minimize` and
        `descend` take these names.
        """
        return {"main": Adam([self])}

    def image_modules(self) -> list[nn.Module]:
        """Returns the rule's own networks that take images, if it has any.

        Each process sees only a share of the images, so the BatchNorm layers of these networks are
        made to take their statistics over all processes.
        """
        return []

    def objective(self, out: Outputs) -> Terms:
        """Returns the scalars to log for one pass. The one named "loss" is minimized.

        The default is the mean risk, which is ERM.
        """
        return {"loss": out.risk}

    def update(self, images: Tensor, labels: Tensor) -> Terms:
        """Takes one training step, and returns the scalars to log, one of them named "loss".

        `labels` is (D, B). `images` is (D, b, ...), and holds only this process's share of each
        domain's batch. The default makes one pass and minimizes `objective`.
        """
        terms = self.objective(self.outputs(images, labels))
        self.minimize(terms["loss"])
        return terms

    def classify(self, features: Tensor) -> Tensor:
        """Returns the logits for these features, both in training and in prediction."""
        logits: Tensor = self.head(features)
        return logits

    def features(self, images: Tensor) -> Tensor:
        """Runs the backbone, and returns the whole batch's features after dropout: (D, B, F)."""
        flat = images.flatten(0, 1)
        if not self.training:
            return torch.unflatten(self._embed(flat), 0, images.shape[:2])
        step = self._current
        world = step.engine.world
        step.backbone_passes += 1
        # The processes' shares differ in size, so random draws inside the backbone would put their
        # common generator out of step. Such a backbone gets a seed of its own.
        if step.backbone_draws:
            with seeded(seed_from(step.seed, step.backbone_passes, world.rank), world.device):
                part = self._embed(flat)
        else:
            part = self._embed(flat)
        whole = self.gather(torch.unflatten(part, 0, images.shape[:2]))
        return functional.dropout(whole, self.hp.dropout) if self.hp.dropout else whole

    # What a rule calls.

    @property
    def t(self) -> int:
        """Returns the number of finished steps, which is 0 during the first."""
        return self._on_host("t").index

    def step_is(self, question: Question) -> bool:
        """Returns `question(self.t)`, as in `self.step_is(lambda t: t < 100)`.

        A capturable rule uses this in place of `t`, so that each answer gets a graph of its own.
        """
        answer = question(self._current.index)
        self._current.answers.append((question, answer))
        return answer

    @property
    def random(self) -> RandomSource:
        """Returns this step's source of random numbers.

        Its draws are the same in every process, and after a run is resumed.
        """
        return self._on_host("random").random

    @property
    def label_list(self) -> list[int]:
        """Returns the batch's labels as a flat list, domain after domain.

        It is read from the host's copy, because reading `labels` from a GPU would stall it.
        """
        labels: list[int] = self._on_host("label_list").host_labels.flatten().tolist()
        return labels

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """Returns the trainable parameters, under the names that `gradients` uses."""
        return self._current.engine.weights

    def outputs(self, images: Tensor, labels: Tensor) -> Outputs:
        """Makes one pass over the batch, and returns it as `objective` receives it."""
        features = self.features(images)
        return Outputs(features, self.classify(features), labels, self.target_loss)

    def domain_risk(self, images: Tensor, labels: Tensor, domain: int) -> Tensor:
        """Returns one domain's risk, from a pass over that domain alone."""
        return self.outputs(images[domain, None], labels[domain, None]).risk

    def minimize(self, loss: Tensor, *optimizers: str) -> None:
        """Takes one step down the gradient of `loss` with the named optimizers, or with "main".

        Use this and not `loss.backward()`: it also averages the gradient over all processes.
        """
        self.descend(self.gradients(loss), *optimizers)

    def gradients(self, loss: Tensor, *, keep_graph: bool = False) -> Gradients:
        """Returns the gradient of `loss` by parameter name, for a rule to change and `descend`.

        Set `keep_graph` to differentiate the same pass again.
        """
        return self._current.engine.gradients(loss, keep_graph=keep_graph)

    def differentiable_gradient(self, loss: Tensor) -> Tensor:
        """Returns the gradient of `loss` as one vector that can itself be part of a loss.

        The rule must set `second_order`.
        """
        if not self.second_order:
            raise UserError(
                f"{type(self).__name__} differentiates gradients. Set `second_order = True` on it."
            )
        return self._current.engine.differentiable_gradient(loss)

    def descend(self, gradients: Gradients, *optimizers: str) -> None:
        """Takes one step with these gradients, by the named optimizers or by "main"."""
        self._current.engine.descend(gradients, optimizers or ("main",))

    def after_warmup(self, steps: int, *, lr: float | None = None) -> bool:
        """Returns whether the first `steps` steps are over.

        At the step that ends the warm-up, it also resets Adam's state, because the loss is about to
        change its scale. If `lr` is given, that becomes the learning rate.
        """
        if self.step_is(lambda t: t == steps):
            self._current.engine.reset(lr)
        return self.step_is(lambda t: t >= steps)

    def gather(self, part: Tensor) -> Tensor:
        """Joins every process's values (D, b, ...) into the whole batch's (D, B, ...).

        Call it before mixing samples. `features` and `outputs` have done so already.
        """
        if not self.training:
            return part
        return self._current.engine.world.gather(part, self._current.batch_size)

    def own(self, whole: Tensor) -> Tensor:
        """Returns the part of (D, B, ...) that lines up with `images`. It reverses `gather`."""
        if not self.training:
            return whole
        share = self._current.engine.world.share(self._current.batch_size)
        return whole[:, share.start : share.stop]

    # What the learner calls.

    def forward(self, images: Tensor) -> Tensor:
        """Returns the logits for one group of images from one domain. Prediction calls this."""
        return self.classify(self.features(images[None]))[0]

    @contextmanager
    def taking(self, step: Step) -> Iterator[None]:
        """Lends the rule its context for one step. The training loop calls this, and no rule does.

        The context is removed afterwards, so that the model stays a plain module that can be
        copied.
        """
        vars(self)["_step"] = step  # This bypasses `nn.Module.__setattr__`, which is slow.
        try:
            yield
        finally:
            vars(self)["_step"] = None

    @property
    def _current(self) -> Step:
        if self._step is None:
            raise RuntimeError("This is available during a training step only.")
        return self._step

    def _on_host(self, what: str) -> Step:
        """Returns the step for a rule to read `what` from, unless a CUDA graph is being recorded.

        A replayed graph runs no Python, so it would keep using the value that was recorded.
        """
        if self._current.recording:
            raise NotCapturable(f"it reads self.{what}")
        return self._current

    def _embed(self, images: Tensor) -> Tensor:
        # A rank without samples must still take part in the backward pass, and many networks
        # cannot reshape an empty batch.
        if not images.shape[0]:
            return self._embed(torch.cat([images, images.new_zeros(1, *images.shape[1:])]))[:0]
        if self._step and self._step.backbone_pass:
            features = self._step.backbone_pass(images)
        else:
            features = features_in(self.precision, self.backbone, images)
        return features.to(self.head.weight.dtype)


ALGORITHMS: Registry[type[Algorithm]] = Registry("algorithm")

Rule = TypeVar("Rule", bound=type[Algorithm])


def register(name: str) -> Callable[[Rule], Rule]:
    """Returns a class decorator that makes a rule available under `name`."""
    if not isinstance(name, str) or not name.replace("-", "_").isidentifier():
        raise UserError(
            f"An algorithm needs a name of letters, digits, _ and -, not {name!r}. It cannot start "
            'with a digit. Write @register("MyRule").'
        )

    def add(rule: Rule) -> Rule:
        if not (isinstance(rule, type) and issubclass(rule, Algorithm)):
            raise UserError(f"The algorithm {name} must subclass histodg.algorithms.Algorithm.")
        ALGORITHMS.add(name, rule)
        return rule

    return add
