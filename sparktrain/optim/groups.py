"""``ParameterGroup``: a rate and a decay of their own for some of a module's parameters."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from sparktrain import checks
from sparktrain.serialization import storable


@storable
@dataclass(frozen=True)
class ParameterGroup:
    """Some of a module's parameters, for an optimizer's ``groups``. A later group's setting overrides an earlier one's.

    Args:
        names: One or several patterns of the names in ``module.named_parameters()``, in which ``*`` is any text.
        rate_factor: Multiplies the optimizer's learning rate at every step.
        weight_decay: Replaces the optimizer's.
    """

    names: str | Sequence[str]
    _: KW_ONLY
    rate_factor: float | None = None
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        names = tuple(self.names) if isinstance(self.names, list | tuple) else (self.names,)
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f'names must be patterns, such as ["*.bias"], but it is {self.names!r:.80}.')
        object.__setattr__(self, "names", names)
        if self.rate_factor is None and self.weight_decay is None:
            raise ValueError(f"The group of {checks.listing(names)} sets nothing. Pass rate_factor or weight_decay.")
        for name in ("rate_factor", "weight_decay"):
            if getattr(self, name) is not None:
                checks.number(name, getattr(self, name))


class GroupSettings(NamedTuple):
    rate_factor: float
    weight_decay: float


def settings_of(name: str, groups: Sequence[ParameterGroup], weight_decay: float) -> GroupSettings:
    """Return one parameter's settings, where ``weight_decay`` is the optimizer's own."""
    rate_factor = 1.0
    for group in groups:
        if any(fnmatchcase(name, pattern) for pattern in group.names):
            rate_factor = rate_factor if group.rate_factor is None else group.rate_factor
            weight_decay = weight_decay if group.weight_decay is None else group.weight_decay
    return GroupSettings(rate_factor, weight_decay)


def require_matches(groups: Sequence[ParameterGroup], names: Collection[str]) -> None:
    for pattern in (pattern for group in groups for pattern in group.names):
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"The pattern {pattern!r} in groups matches none of the parameters that the optimizer trains, which "
                f"are {checks.listing(list(names))}. It must match a whole name, so add * where the names go on."
            )
