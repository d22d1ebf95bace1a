"""A worker's result without its arrays, as it travels to the driver."""

from __future__ import annotations

import json
from collections.abc import Iterator

from sparktrain.training.records import Persistable
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.stats import Event, SparkTrainingStats

_RECORDS = ("listener_meta_data", "listener_static_info", "listener_updates")


def of_result(result: Result) -> str:
    records = {
        name: [(_name(type(each)), each.to_bytes().decode("latin-1")) for each in getattr(result, name)]
        for name in _RECORDS
    }
    return json.dumps([result.rows, result.score, result.training_stats and result.training_stats.events, records])


def to_result(report: str) -> Result:
    """A record's class is looked up among those that the driver has defined, and is never imported."""
    rows, score, events, records = json.loads(report)
    classes = {_name(each): each for each in _family(Persistable)} if any(records.values()) else {}
    rebuilt = {
        name: [classes.get(kind, Persistable).from_bytes(data.encode("latin-1")) for kind, data in each]
        for name, each in records.items()
    }
    stats = SparkTrainingStats(Event(*event) for event in events or ())
    return Result(rows=rows, score=score, training_stats=stats, **rebuilt)  # type: ignore[arg-type]


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _family(kind: type[Persistable]) -> Iterator[type[Persistable]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
