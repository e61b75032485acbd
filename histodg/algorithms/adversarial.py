"""Defines the rules that hide the domain from a discriminator."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from histodg.algorithms.base import Algorithm, Terms, register, sample_losses, space
from histodg.algorithms.engine import Adam
from histodg.hyperparameters import Hyperparameter, choice, pow2, pow10

FAMILY = "adversarial"


@register("DANN")
class DANN(Algorithm):
    """A discriminator learns to tell the domain from the features, and the network to stop it."""

    family, paper = FAMILY, "Ganin 2016"
    needs_classes = False
    capturable = True
    needs_two_domains = True
    hyperparameters = space(
        penalty_weight=Hyperparameter(1.0, pow10(-2, 2)),
        gradient_penalty=Hyperparameter(0.0, pow10(-2, 1)),
        discriminator_steps=Hyperparameter(1, pow2(0, 3), least=1),
        beta1=Hyperparameter(0.5, choice(0.0, 0.5), most=0.999),
        discriminator_lr=Hyperparameter(5e-5, pow10(-5, -3.5)),
        discriminator_weight_decay=Hyperparameter(0.0, pow10(-6, -2)),
        discriminator_width=Hyperparameter(256, pow2(6, 10), least=1),
        discriminator_depth=Hyperparameter(3, choice(3, 4, 5), least=1),
        discriminator_dropout=Hyperparameter(0.0, choice(0.0, 0.1, 0.5), most=0.99),
    )

    def build(self) -> None:
        layers: list[nn.Module] = []
        inputs, hidden = self.width, self.hp.discriminator_width
        for _ in range(self.hp.discriminator_depth - 1):
            layers += (
                nn.Linear(inputs, hidden),
                nn.Dropout(self.hp.discriminator_dropout),
                nn.ReLU(),
            )
            inputs = hidden
        self.discriminator = nn.Sequential(*layers, nn.Linear(inputs, self.domains))

    def optimizers(self) -> Mapping[str, Adam]:
        network, betas = [self.backbone, self.head], (self.hp.beta1, 0.9)
        return {
            "main": Adam(network, betas=betas),
            "discriminator": Adam(
                [module for module in self.children() if module not in network],
                lr=self.hp.discriminator_lr,
                weight_decay=self.hp.discriminator_weight_decay,
                betas=betas,
            ),
        }

    def update(self, images: Tensor, labels: Tensor) -> Terms:
        k = self.hp.discriminator_steps
        discriminating = self.step_is(lambda t: (t + 1) % (k + 1) < k)
        with torch.set_grad_enabled(not discriminating):
            out = self.outputs(images, labels)
        domain_loss = self._domain_loss(out.features, labels)
        loss = out.risk - self.hp.penalty_weight * domain_loss
        if discriminating:
            self.minimize(domain_loss, "discriminator")
        else:
            self.minimize(loss)
        return {"loss": loss, "risk": out.risk, "discriminator_loss": domain_loss}

    def _domain_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        inputs = self.condition(features, labels).requires_grad_()
        domains = torch.arange(self.domains, device=labels.device)[:, None].expand(labels.shape[:2])
        losses = sample_losses(self.discriminator(inputs), domains)
        loss = self.average(losses, labels)
        if self.hp.gradient_penalty:
            (slopes,) = torch.autograd.grad(losses.sum(), inputs, create_graph=True)
            loss = loss + self.hp.gradient_penalty * slopes.square().sum(-1).mean()
        return loss

    def condition(self, features: Tensor, labels: Tensor) -> Tensor:
        """Returns what the discriminator sees. CDANN adds the class to it."""
        return features

    def average(self, losses: Tensor, labels: Tensor) -> Tensor:
        """Returns the mean of the discriminator's losses. CDANN weighs them by class."""
        return losses.mean()


@register("CDANN")
class CDANN(DANN):
    """Extends DANN: the discriminator is told the class, and weighs all classes alike."""

    paper = "Li 2018"
    capturable = True

    def build(self) -> None:
        super().build()
        self.class_embedding = nn.Embedding(self.classes, self.width)

    def condition(self, features: Tensor, labels: Tensor) -> Tensor:
        embedded: Tensor = self.class_embedding(labels)
        return features + embedded

    def average(self, losses: Tensor, labels: Tensor) -> Tensor:
        of_same_label = (labels[..., None] == labels.flatten()).sum(-1)
        return (losses / (self.classes * of_same_label)).sum()
