"""A worker's result without its arrays, as it travels to the driver."""

from __future__ import annotations

import json

from sparktrain.training.observers.records import packed, unpacked
from sparktrain.training.observers.stats import Event, SparkTrainingStats
from sparktrain.training.result import ParameterAveragingTrainingResult as Result

_RECORDS = ("listener_meta_data", "listener_static_info", "listener_updates")


def of_result(result: Result) -> str:
    records = {name: list(map(packed, getattr(result, name))) for name in _RECORDS}
    return json.dumps([result.rows, result.score, result.training_stats and result.training_stats.events, records])


def to_result(report: str) -> Result:
    rows, score, events, records = json.loads(report)
    rebuilt = {name: unpacked(each) for name, each in records.items()}
    stats = SparkTrainingStats(Event(*event) for event in events or ())
    return Result(rows=rows, score=score, training_stats=stats, **rebuilt)  # type: ignore[arg-type]
