"""The settings of the recommender for histories, and what ``"auto"`` chooses for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from sparktrain import checks
from sparktrain.checks import Auto
from sparktrain.data.columns.base import IdNeeds
from sparktrain.data.encoding.schema import Needs
from sparktrain.data.heads.events import Events
from sparktrain.data.shards.shard import Shard
from sparktrain.models.base import Model
from sparktrain.models.change import Change
from sparktrain.models.history.catalogue import Catalogue, ItemSurvey
from sparktrain.models.history.network import DESCRIPTIONS, HistoryNetwork
from sparktrain.models.recipe import Budget, Recipe, clamp, power_of_two, two_digits
from sparktrain.models.signature import Signature
from sparktrain.optim.adaptive import AdamW
from sparktrain.optim.base import Optimizer
from sparktrain.optim.rows import RowAdaGrad
from sparktrain.optim.schedules import LinearDecay
from sparktrain.optim.sgd import SGD
from sparktrain.serialization import storable

_STEPS_IN_AN_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH = 16, 64, 8192
_EPOCHS_OF_ONE_ROW, _MOST_EPOCHS, _MOST_EVENTS = 250, 20, 40_000_000
_DISTANCE, _DECAY = 0.5, 1.0
_ROW_STEP = 1.3  # The length of a row's first step.
_L2 = {False: 0.15, True: 0.05}  # By whether there is an order.


class HistoryRecipe(Recipe):
    def batch_size(self) -> int:
        """A step on few users is noisy, and pays for the sampled items all the same. So large logs take few steps."""
        least = clamp(power_of_two(self.sizes.rows / 200), _SMALLEST_BATCH, 1024)
        return self.batch_for(_STEPS_IN_AN_EPOCH, least, _LARGEST_BATCH)

    def epochs(self, steps_per_epoch: int, batch_size: int) -> int:
        rows = self.sizes.rows
        return clamp(min(_EPOCHS_OF_ONE_ROW / rows**0.25, _MOST_EVENTS / rows), 1, _MOST_EPOCHS)

    def outer_optimizer(self, budget: Budget) -> Optimizer:
        return SGD(learning_rate=1.0)

    def optimizer(self, budget: Budget, outer: Optimizer) -> Optimizer:
        """It trains only the turn, which decay keeps from memorizing."""
        peak = _DISTANCE / math.sqrt(budget.steps * self.model.rank) * self.share_of_steps(budget)
        return AdamW(learning_rate=LinearDecay(two_digits(peak)), weight_decay=_DECAY)

    def row_optimizer(self) -> RowAdaGrad:
        """Many workers take fewer steps each, and so longer ones."""
        rate = _ROW_STEP / math.sqrt(self.model.rank) * clamp(self.sizes.workers // 2, 1, 16) ** 0.25
        return RowAdaGrad(learning_rate=two_digits(rate), prior=1.0, decays=True)


@storable
@dataclass(frozen=True, kw_only=True)
class HistoryRecommender(Model):
    """Recommends from the items in a user's history, so a new visitor needs no new fit.

    Pass ``features=[user, item]`` and ``label=None``. Any further features describe the item. With ``order``, recent
    events count for more, and it learns what comes next.

    Args:
        rank: The length of the vectors. By default it follows the events and the items.
        l2: The penalty on the squares of an event's vector. By default it is lower with an order.
        negatives: How many items a minibatch samples.
        min_count: An item with fewer training events is unknown.
        catalogue: What a fit found of the items, which is how that is kept and saved. Leave it out.

    Example:
        >>> events = {"user": [n // 2 for n in range(400)], "item": ["tea", "milk", "gin", "lime"] * 100}
        >>> wrapper = st.ParallelWrapper(num_workers=1, seed=0)
        >>> fitted = wrapper.fit(st.HistoryRecommender(), events, features=["user", "item"], label=None)
        >>> fitted.recommend(history=["gin"], exclude=["gin"], k=1)["item"].tolist()
        ['lime']
    """

    rank: int | Auto = "auto"
    l2: float | Auto = "auto"
    negatives: int = 1024
    min_count: int = 1
    catalogue: Catalogue | None = field(default=None, repr=False, compare=False)

    task, recipe = Events.task, HistoryRecipe

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", checks.whole_number("rank", self.rank, most=1024, auto=True))
        if not checks.is_auto(self.l2):
            object.__setattr__(self, "l2", checks.number('l2, unless it is "auto",', self.l2))
        for name in ("negatives", "min_count"):
            object.__setattr__(self, name, checks.whole_number(name, getattr(self, name)))

    @property
    def needs(self) -> Needs:
        return Needs(self.task, ids=IdNeeds(self.min_count, is_pair=True))

    def bind(self, signature: Signature, sample: Any, seed: int) -> Model:
        """Items with more events get longer vectors. Many get shorter ones, which are quicker to search."""
        counts = signature.ids[0].counts
        wanted = min(24 * counts.mean(dtype=float), len(counts), max(2**23 / len(counts), 64), 2**26 / len(counts), 512)
        rank = 2 ** round(math.log2(max(wanted, 8))) if self.rank == "auto" else self.rank
        return replace(self, rank=rank, l2=_L2[signature.head.order is not None] if self.l2 == "auto" else self.l2)

    def surveyor(self, signature: Signature, rows: int) -> Callable[[int, Mapping[str, Shard]], Any]:
        assert isinstance(signature.head, Events)
        return partial(ItemSurvey.of_shard, signature.head, signature.layout)

    def surveyed(self, signature: Signature, survey: ItemSurvey) -> Model:
        return replace(self, catalogue=Catalogue.of(survey))

    def grown(self, signature: Signature, change: Change, survey: ItemSurvey) -> Model:
        return replace(self, catalogue=Catalogue.of(survey, self.catalogue, change))

    def unsurveyed(self) -> Model:
        return replace(self, catalogue=None)

    without_weights = unsurveyed

    @property
    def table_sizes(self) -> dict[str, int]:
        return {} if self.catalogue is None else {DESCRIPTIONS: len(self.catalogue.places)}

    def rows_of_features(self, change: Change) -> None:
        return None

    def settings(self) -> Mapping[str, object]:
        return {"rank": self.rank, "l2": self.l2}

    def build(self, signature: Signature, *, gpu: int | None = None, dtype: type = np.float32) -> HistoryNetwork:
        if self.rank == "auto" or self.l2 == "auto" or self.catalogue is None:
            raise ValueError("HistoryRecommender takes its items from the training rows. Fit it first.")
        return HistoryNetwork(signature, self.catalogue, self.rank, self.l2, self.negatives, dtype)
