"""Where a fit's time went, worked out from its stats."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

from sparktrain.training.observers.stats import COMPUTE, SparkTrainingStats

_INGEST = ["check_executors", "ingest", "fill_shards"]
_BESIDE_ROUNDS = ["validate", "checkpoint"]
_COMPUTE = list(COMPUTE)
_MOST_MARKS_IN_A_LANE = 120
DRIVER = -1


@dataclass(frozen=True)
class Timing:
    """``turns`` has a row for each worker and round, with its ``start`` and its seconds of each kind."""

    events: pd.DataFrame
    turns: pd.DataFrame
    seconds: dict[str, float]  # They add up to the fit's time.

    @classmethod
    def of(cls, stats: SparkTrainingStats) -> Timing | None:
        events = stats.to_pandas()
        own = events[events.worker.notna()]
        if own.empty:
            return None
        groups = own.groupby(["round", "worker"])
        phases = own.groupby(["round", "worker", "phase"]).seconds.sum().unstack()
        phases = phases.reindex(columns=[*_COMPUTE, "push_pull", "total"]).fillna(0)
        turns = groups.agg({"start": "min", "rows": "max", "machine": "first", "process": "first", "thread": "first"})
        turns["compute"] = (phases[_COMPUTE].sum(axis=1) - phases.push_pull).clip(lower=0)
        turns["exchange"], turns["hooks"] = (phases.total - turns.compute).clip(lower=0), phases.hooks
        turns = turns.reset_index()

        # Workers that share a task slot take turns, so a round lasts as long as its busiest slot.
        slots = turns.groupby(["round", "machine", "process", "thread"]).compute.sum().groupby("round")
        on_driver = events[events.worker.isna()].groupby("phase").seconds.sum()
        seconds = {
            "Ingest": on_driver.reindex(_INGEST).sum(),
            "Compute": slots.mean().sum(),
            "Waiting": (slots.max() - slots.mean()).sum(),
            "Validation and checkpoints": on_driver.reindex(_BESIDE_ROUNDS).sum(),
        }
        return cls(events, turns, {**seconds, "Exchange": max(_whole(events) - sum(seconds.values()), 0)})

    def share(self, name: str) -> float:
        return self.seconds[name] / sum(self.seconds.values())

    def marks(self) -> pd.DataFrame:
        """The timeline's bars: ``lane``, ``kind``, ``start`` and ``seconds``. Many rounds are drawn as one."""
        step = max(self.events["round"].max() / _MOST_MARKS_IN_A_LANE, 1)
        turns = self.turns.groupby([self.turns.worker.rename("lane"), (self.turns["round"] - 1) // step])
        turns = turns.agg({"start": "min", "compute": "sum", "exchange": "sum"}).reset_index()
        kinds = {
            **dict.fromkeys(_INGEST, "Ingest"),
            **dict.fromkeys(_BESIDE_ROUNDS, "Validation and checkpoints"),
            **dict.fromkeys(["broadcast", "aggregate", "process_params", "meet", "snapshot", "replay"], "Exchange"),
        }
        driver = (
            self.events[self.events.worker.isna()].assign(kind=lambda each: each.phase.map(kinds)).dropna(subset="kind")
        )
        apart = driver.phase.where(driver["round"] == 0, "") if step > 1 else driver.phase
        driver = driver.groupby(["kind", (driver["round"] - 1) // step, apart]).agg({"start": "min", "seconds": "sum"})
        parts = [
            turns.assign(kind="Compute", seconds=turns.compute),
            turns.assign(kind="Exchange", seconds=turns.exchange, start=turns.start + turns.compute),
            driver.reset_index().assign(lane=DRIVER),
        ]
        marks = pd.concat([each[["lane", "kind", "start", "seconds"]] for each in parts])
        return marks.assign(start=marks.start - marks.start.min())


def _whole(events: pd.DataFrame) -> float:
    """A resumed fit's events come from several runs, each of which begins with its own ingest."""
    driver = events[events.worker.isna()]
    runs = driver.groupby((driver.phase == "ingest").cumsum().clip(lower=1))
    if runs.ngroups == 1 and (driver.phase == "fit").any():
        return driver.seconds[driver.phase == "fit"].sum()
    spans = [run[~run.phase.isin(["check_executors", "fit"])] for _, run in runs]
    return sum((run.start + run.seconds).max() - run.start.min() for run in spans if len(run))
