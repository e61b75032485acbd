"""What is predicted of a sample. Each kind of target is one module, which is imported here."""

from histodg.targets.base import MEASURES, Target, register_target, target_of
from histodg.targets.classes import Classes
from histodg.targets.grades import Grades
from histodg.targets.measures import PERCENT, Floats, Measure, Unit, mean_defined
from histodg.targets.numbers import Number
from histodg.targets.survival import Survival

__all__ = [
    "MEASURES",
    "PERCENT",
    "Classes",
    "Floats",
    "Grades",
    "Measure",
    "Number",
    "Survival",
    "Target",
    "Unit",
    "mean_defined",
    "register_target",
    "target_of",
]
