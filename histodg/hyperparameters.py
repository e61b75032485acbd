"""Hyper-parameters: a default, and the distribution that later draws come from."""

import math
from collections.abc import Mapping
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from histodg._util.files import seed_from
from histodg.errors import UserError

Value = bool | int | float | str


def rounded(value: float) -> float:
    """Keep six digits, so that a run's key is the same where `pow` differs in its last bit."""
    return float(f"{value:.6g}")


class Search(BaseModel):
    """One distribution. `pow10: [a, b]` is 10^U(a,b), and `pow2` alike."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    uniform: tuple[float, float] | None = None
    pow10: tuple[float, float] | None = None
    pow2: tuple[float, float] | None = None
    choice: tuple[Value, ...] | None = None

    @model_validator(mode="after")
    def _one_distribution(self) -> Self:
        if len([given for _, given in self if given]) != 1:
            raise ValueError("give exactly one of uniform, pow10, pow2 and choice")
        low, high = self.uniform or self.pow10 or self.pow2 or (0, 0)
        if low > high:
            raise ValueError("give the lower bound first")
        if (self.pow10 or self.pow2) and high > 64:
            raise ValueError("give exponents: `pow10: [0, 3]` is from 1 to 1000")
        return self

    def quantile(self, fraction: float) -> Value:
        if self.choice:
            return self.choice[min(int(fraction * len(self.choice)), len(self.choice) - 1)]
        low, high = self.uniform or self.pow10 or self.pow2 or (0, 0)
        value = low + fraction * (high - low)
        return value if self.uniform else math.pow(10 if self.pow10 else 2, value)

    def holds(self, value: Value) -> bool:
        """Tell whether the value is one of the choices, or lies between the bounds."""
        if self.choice:
            return value in self.choice
        if isinstance(value, str):
            return False
        low, high = (rounded(float(self.quantile(end))) for end in (0, 1))
        return low <= value <= high

    def scaled(self, factor: float) -> "Search":
        if self.choice:
            return choice(*(float(option) * factor for option in self.choice))
        if self.uniform:
            return uniform(self.uniform[0] * factor, self.uniform[1] * factor)
        kind, shift = (pow10, math.log10(factor)) if self.pow10 else (pow2, math.log2(factor))
        low, high = self.pow10 or self.pow2 or (0, 0)
        return kind(low + shift, high + shift)

    def __str__(self) -> str:
        if self.choice:
            return "{" + ", ".join(map(str, self.choice)) + "}"
        low, high = self.uniform or self.pow10 or self.pow2 or (0, 0)
        return f"{'10^' if self.pow10 else '2^' if self.pow2 else ''}U({low:g},{high:g})"


def uniform(low: float, high: float) -> Search:
    return Search(uniform=(low, high))


def pow10(low: float, high: float) -> Search:
    return Search(pow10=(low, high))


def pow2(low: float, high: float) -> Search:
    return Search(pow2=(low, high))


def choice(*options: Value) -> Search:
    return Search(choice=options)


class Hyperparameter:
    """The default's type is the type of every value: with an integer, draws are rounded down.

    `search` comes from `uniform`, `pow10`, `pow2` or `choice`, which lie beside this class.
    """

    def __init__(
        self,
        default: Value,
        search: Search | None = None,
        *,
        least: float = 0,
        most: float = math.inf,
    ) -> None:
        self.default, self.search, self.least, self.most = default, search, least, most

    def scaled(self, factor: float) -> "Hyperparameter":
        """Return a copy whose default, draws and bounds are multiplied by `factor`."""
        default = rounded(float(self.default) * factor)
        return Hyperparameter(
            int(default) if type(self.default) is int else default,
            self.search and self.search.scaled(factor),
            least=math.floor(self.least * factor)
            if type(self.default) is int
            else self.least * factor,
            most=self.most * factor,
        )

    def checked(self, name: str, value: Value) -> Value:
        """Return a value that the user gave as this parameter's type, or refuse it."""
        kind = type(self.default)
        if kind in (bool, str):
            if type(value) is kind:
                return value
            expected = "true or false" if kind is bool else "text"
        else:
            if (
                not isinstance(value, bool | str)
                and math.isfinite(value)
                and self.least <= value <= self.most
                and (kind is float or value == int(value))
            ):
                return kind(value)
            expected = f"a {'whole ' if kind is int else ''}number of at least {self.least:g}"
            expected += f" and at most {self.most:g}" if self.most < math.inf else ""
        raise UserError(f"The hyper-parameter {name} must be {expected}, not {value!r}.")

    def at(self, name: str, search: Search, fraction: float) -> Value:
        value = search.quantile(fraction)
        if type(self.default) is int and isinstance(value, float):
            value = math.floor(value)
        return self.checked(name, value)

    def __str__(self) -> str:
        default = f"{self.default:g}" if isinstance(self.default, float) else str(self.default)
        if self.search is None:
            return default
        floored = type(self.default) is int and not self.search.choice
        return f"{default} ~ ⌊{self.search}⌋" if floored else f"{default} ~ {self.search}"


Space = Mapping[str, Hyperparameter]

SHARED: Space = {
    "lr": Hyperparameter(5e-5, pow10(-5, -3.5)),
    "weight_decay": Hyperparameter(0.0, pow10(-6, -2)),
    "dropout": Hyperparameter(0.0, choice(0, 0.1, 0.5), most=0.99),
    "batch_size": Hyperparameter(32, pow2(5, 6), least=2),
}
LARGE_BATCHES: Space = {"batch_size": Hyperparameter(64, pow2(7, 7.5), least=2)}


def draw_values(
    space: Space,
    draw: int,
    trial: int,
    fixed: Mapping[str, Value] | None = None,
    ranges: Mapping[str, Search] | None = None,
) -> dict[str, Value]:
    """Return the values of one draw. They depend on (draw, trial, name) alone.

    Draw 0 is the defaults, except that it takes the middle of a range in `ranges` that leaves the
    default out.
    """
    values = {}
    for name, parameter in space.items():
        own_range = (ranges or {}).get(name)
        search = own_range or parameter.search
        default_allowed = own_range is None or own_range.holds(parameter.default)
        if fixed and name in fixed:
            values[name] = parameter.checked(name, fixed[name])
        elif search is None or (draw == 0 and default_allowed):
            values[name] = parameter.default
        else:
            fraction = np.random.default_rng(seed_from(draw, trial, name)).random() if draw else 0.5
            value = parameter.at(name, search, fraction)
            values[name] = rounded(value) if isinstance(value, float) else value
    return values
