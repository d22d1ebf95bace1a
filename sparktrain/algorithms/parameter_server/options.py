"""The options of training through a parameter server, and what ``"auto"`` chooses for them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from sparktrain import checks
from sparktrain.algorithms.parameter_server.rules import FTRL
from sparktrain.algorithms.parameter_server.updater import ModelUpdater
from sparktrain.checks import Auto
from sparktrain.training.options import FitOptions

MOST_SERVERS = 4096


@dataclass(kw_only=True)
class ServerOptions(FitOptions):
    num_servers: int | Auto = "auto"
    updater: ModelUpdater | Auto = "auto"
    sharding: str = "hash"
    steps_per_round: int = 50

    SETTLED = ("batch_size", "num_servers", "updater")
    FIXED = (*FitOptions.FIXED, "sharding", "steps_per_round")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.num_servers = checks.whole_number("num_servers", self.num_servers, most=MOST_SERVERS, auto=True)
        if not checks.is_auto(self.updater):
            example = (
                '"auto" or a ModelUpdater from sparktrain.paramserver: FTRL, AdaGradUpdater, SGDUpdater or your own'
            )
            updater = checks.instance("updater", self.updater, ModelUpdater, example)
            checks.one_of("The updater's reduction", updater.reduction, ["sum", "mean"])
        checks.one_of("sharding", self.sharding, ["hash", "range"])
        self.steps_per_round = checks.whole_number("steps_per_round", self.steps_per_round)


def auto_batch_size(rows: int, workers: int) -> int:
    """About 200 steps an epoch. Larger steps spread the cost of the messages, and of the keys that most rows share."""
    return int(min(max(2 ** round(math.log2(rows / workers / 200)), 16), 8192))


def auto_epochs(rows: int) -> int:
    """Rare keys are memorized when their rows come again, so large data gets one pass."""
    return min(math.ceil(50_000 / rows), 20)


def auto_updater(rows: int) -> ModelUpdater:
    """A key's first rate is always 0.1. With few rows it falls more slowly, as there are few steps to get anywhere."""
    alpha = round(min(max(2 / rows**0.2, 0.15), 0.5), 2)
    return FTRL(alpha=alpha, beta=round(10 * alpha, 1))
