"""A method: an update rule, and the parts that are joined to it with +."""

import re
from dataclasses import dataclass

from histodg.algorithms import ALGORITHMS
from histodg.errors import UserError, unknown
from histodg.models import BACKBONES, ENCODERS, SSL
from histodg.planning.parts import PARTS, SWAD, Part
from histodg.planning.robust import ROBUST, ROBUST_PARTS
from histodg.stain import STAINS, Normalizer

ORDER_IN_NAME = (
    *("recipe", "probe", "backbone", "size", "standardize", "tuning"),
    *("normalizer", "augmenter", "scanner", "harmonizer", "spread", "intercepts"),
    *("balance", "start", "averaging", "adaptation"),
)
OF_STEPS = ("recipe", "rule", "tuning", "balance", "start", "averaging", "adaptation")
"""A probe takes no steps, and so none of these parts."""
OF_A_PROBE = ("spread", "intercepts")


@dataclass(frozen=True)
class Method:
    """A method's rule and parts, each under the name that it is registered by."""

    rule: str = "ERM"
    backbone: str | None = None
    """None stands for `train.backbone`."""
    normalizer: str | None = None
    augmenter: str | None = None
    averaging: str | None = None
    scanner: str | None = None
    tuning: str | None = None
    start: str | None = None
    harmonizer: str | None = None
    adaptation: str | None = None
    recipe: str | None = None
    """A recipe, such as `Robust`, supplies the parts that the method's name leaves open."""
    probe: str | None = None
    """A probe has the network of ERM, with a linear head that is solved for and not trained."""
    spread: str | None = None
    intercepts: str | None = None
    balance: str | None = None
    standardize: str | None = None
    size: str | None = None
    """A size such as `224px` takes the place of `train.input_size`."""

    @property
    def input_size(self) -> int | None:
        return int(self.size.removesuffix("px")) if self.size else None

    @property
    def name(self) -> str:
        """One spelling for each method. ERM with one recipe goes by that recipe's name."""
        implied = ROBUST_PARTS if self.recipe else {}
        extras = [
            part
            for role in ORDER_IN_NAME
            if (part := getattr(self, role)) and part != implied.get(role)
        ]
        alone = len(extras) == 1 and (extras[0] == SSL or extras[0] in STAINS)
        implies_rule = self.rule == "ERM" and (alone or self.recipe or self.probe)
        return "+".join(extras if implies_rule else [self.rule, *extras])

    @property
    def parts(self) -> list[Part]:
        return [part for name, part in PARTS.items() if getattr(self, part.role) == name]

    @property
    def uses_test_batches(self) -> bool:
        """Whether a prediction depends on other, unlabelled samples of its domain."""
        return ALGORITHMS[self.rule].uses_test_batches or any(p.uses_new_site for p in self.parts)

    @classmethod
    def parse(cls, text: str) -> "Method":
        parts: dict[str, str] = {}
        for word in text.split("+"):
            role, name = _identify(word.strip())
            if role in parts:
                raise UserError(
                    f"{text} has more than one {role}: {parts[role]} and {name}. "
                    "To compare them, list two methods."
                )
            parts[role] = name
        if "probe" in parts and (others := [parts[role] for role in OF_STEPS if role in parts]):
            raise UserError(
                f"{text} joins Probe to {others[0]}, but a probe is solved and takes no training "
                "steps. To compare them, list two methods."
            )
        if "probe" not in parts and (own := [parts[role] for role in OF_A_PROBE if role in parts]):
            raise UserError(f"{own[0]} is a part of a probe. Write Probe+{own[0]}.")
        return cls(**(ROBUST_PARTS | parts if "recipe" in parts else parts))


def _identify(word: str) -> tuple[str, str]:
    if word in ALGORITHMS:
        return "rule", ALGORITHMS.spelling(word)
    if word in STAINS:
        role = "normalizer" if issubclass(STAINS[word], Normalizer) else "augmenter"
        return role, STAINS.spelling(word)
    if word.upper() == SSL:
        return "backbone", SSL
    # A plug-in that already had one of the parts' names keeps it.
    if word in BACKBONES and word.upper() != SWAD:
        return "backbone", BACKBONES.spelling(word)
    for name, part in PARTS.items():
        if word.lower() == name.lower():
            return part.role, name
    if word.lower() == ROBUST.lower():
        return "recipe", ROBUST
    if re.fullmatch(r"[1-9]\d*px", word.lower()):
        return "size", word.lower()
    if word.lower() in ENCODERS:
        return "backbone", word.lower()
    if "." in word or "/" in word:
        return "backbone", word
    raise unknown("algorithm", word, [*ALGORITHMS, SSL, *STAINS, *PARTS, ROBUST, *BACKBONES])
