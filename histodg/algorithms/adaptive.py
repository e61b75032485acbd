"""Defines the rules that adapt to a new domain from the batch that they are asked to predict."""

import torch
from torch import Tensor, nn

from histodg.algorithms.base import Algorithm, Outputs, Terms, register, space
from histodg.errors import UserError
from histodg.hyperparameters import Hyperparameter, choice

FAMILY = "adaptive"


@register("MTL")
class MTL(Algorithm):
    """Marginal transfer learning: the head also sees the mean features of the sample's domain.

    DomainBed overwrites that mean with Gaussian noise, also in prediction. Here it is used.
    """

    family, paper = FAMILY, "Blanchard 2021"
    needs_classes = False
    capturable = True
    hyperparameters = space(ema=Hyperparameter(0.99, choice(0.5, 0.9, 0.99, 1.0), most=1))
    uses_test_batches = True
    embeddings: Tensor

    def build(self) -> None:
        self.head = nn.Linear(2 * self.width, self.classes)
        self.register_buffer("embeddings", torch.zeros(self.domains, 1, self.width))

    def classify(self, features: Tensor) -> Tensor:
        embeddings = features.mean(1, keepdim=True)
        if self.training:
            embeddings = self.embeddings.lerp(embeddings, self.hp.ema)
            self.embeddings.copy_(embeddings.detach())
        return super().classify(torch.cat([features, embeddings.expand_as(features)], -1))

    def objective(self, out: Outputs) -> Terms:
        return {"loss": out.risks.sum(), "risk": out.risk}


@register("ARM")
class ARM(Algorithm):
    """Adaptive risk minimization: a summary of the batch joins each image as a fourth channel.

    The context network is trained, unless `train_context` is false; DomainBed's never is. The
    backbone must start with a convolution, as CNNs and ViTs do.
    """

    family, paper = FAMILY, "Zhang 2021"
    needs_classes = False
    capturable = True
    hyperparameters = space(
        batch_size=Hyperparameter(8, least=2),
        context_width=Hyperparameter(64, least=1),
        train_context=Hyperparameter(True),
    )
    uses_test_batches = True
    needs_pixels = True

    def build(self) -> None:
        width = self.hp.context_width
        self.context = nn.Sequential(
            *(nn.Conv2d(3, width, 5, padding=2), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, width, 5, padding=2), nn.BatchNorm2d(width), nn.ReLU()),
            nn.Conv2d(width, 1, 5, padding=2),
        ).requires_grad_(self.hp.train_context)
        _add_input_channel(self.backbone)

    def features(self, images: Tensor) -> Tensor:
        maps = self.gather(self.context(images.flatten(0, 1)).unflatten(0, images.shape[:2]))
        runs = maps.flatten(0, 1).split(self.hp.batch_size)
        context = torch.cat([run.mean(0).expand_as(run) for run in runs]).view_as(maps)
        return super().features(torch.cat([images, self.own(context)], 2))

    def image_modules(self) -> list[nn.Module]:
        return [self.context]


def _add_input_channel(backbone: nn.Module) -> None:
    """Gives the first convolution a fourth input channel, as a copy of its first."""
    stems = (m for m in backbone.modules() if isinstance(m, nn.Conv2d) and m.in_channels == 3)
    stem = next(stems, None)
    if stem is None or stem.groups != 1:
        raise UserError(
            "ARM adds a channel to the backbone's first convolution, and this backbone has no "
            "ordinary Conv2d with 3 input channels. Choose another backbone, or leave ARM out."
        )
    weight = stem.weight.detach()
    stem.weight = nn.Parameter(torch.cat([weight, weight[:, :1]], 1), stem.weight.requires_grad)
    stem.in_channels = 4
    # Hugging Face's embedding layers check their input against this attribute.
    for module in backbone.modules():
        if getattr(module, "num_channels", None) == 3 and stem in module.modules():
            vars(module)["num_channels"] = 4
