"""Classifies a domain by prototypes of its own most confident samples (T3A, Iwasawa 2021)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from histodg.errors import UserError


def prototype_logits(features: Tensor, logits: Tensor, rows: Tensor, supports: int) -> Tensor:
    """Returns T3A's logits for all of a domain's samples at once, so their order does not matter.

    `rows` are the head's weights, one row for each class. `logits` are what the head made of
    `features`.
    """
    entropy = torch.special.entr(logits.softmax(1)).sum(1)
    confident_first = entropy.argsort(stable=True)
    directions, answers = functional.normalize(features[confident_first]), logits.argmax(1)
    sums = [directions[answers[confident_first] == c][:supports].sum(0) for c in range(len(rows))]
    return features @ functional.normalize(functional.normalize(rows) + torch.stack(sums)).T


@dataclass(frozen=True)
class Prototypes:
    """Stands between a rule's predictions and their scores."""

    head: nn.Module
    supports: int

    def observe(self, predict: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Returns each sample's logits, followed by the features that the head was given."""
        given: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, arguments: given.append(arguments[0])):
            logits = predict(inputs)
        if len(given) != 1 or not isinstance(self.head, nn.Linear):
            raise UserError(
                "T3A needs an algorithm that predicts with one linear head. Leave T3A out."
            )
        return torch.cat([logits.float(), given[0].flatten(0, -2).float()], 1)

    def logits(self, observed: Tensor) -> Tensor:
        """Returns T3A's logits, from what `observe` returned for a whole domain."""
        assert isinstance(self.head, nn.Linear)
        rows = self.head.weight.detach().to(observed)
        logits, features = observed.split(list(rows.shape), 1)
        return prototype_logits(features, logits, rows, self.supports)
