"""What the built-in regressions share: the choice of a loss."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from sparktrain import checks
from sparktrain.data.encoding.objectives import SQUARED, Objective
from sparktrain.data.encoding.schema import Needs
from sparktrain.models.base import Model


@dataclass(frozen=True, kw_only=True, repr=False)
class Regression(Model):
    """The loss and its options are kept as one field, since ``loss`` is a method of the linear models."""

    objective: Objective = field(default=SQUARED, repr=False)

    task = "regression"

    @property
    def needs(self) -> Needs:
        return super().needs._replace(objective=self.objective)

    def _set_objective(self, kept: Objective | dict[str, Any] | None, **options: Any) -> None:
        """``dataclasses.replace`` passes the earlier objective, and ``asdict`` makes a dict of it."""
        kept = Objective(**kept) if isinstance(kept, dict) else kept or SQUARED
        checks.instance("objective", kept, Objective, "left out: pass loss= instead")
        given = {name: each for name, each in options.items() if each is not None}
        earlier = kept if given.get("loss", kept.loss) == kept.loss else SQUARED
        object.__setattr__(self, "objective", replace(earlier, **given))

    def _with_objective(self, text: str) -> str:
        return text if self.objective == SQUARED else f"{text[:-1]}, {self.objective})"
