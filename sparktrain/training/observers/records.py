"""Listeners' records, and where they go."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

P = TypeVar("P", bound="Persistable")


@dataclass(frozen=True, kw_only=True)
class Persistable:
    """A record under four keys, with ``timestamp`` in seconds since 1970. ``data`` holds JSON's types."""

    run_id: str
    type_id: str
    worker_id: int
    timestamp: float
    data: Any = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), default=_from_numpy).encode()

    @classmethod
    def from_bytes(cls: type[P], data: bytes) -> P:
        return cls(**json.loads(data))


@dataclass(frozen=True, kw_only=True)
class StorageMetaData(Persistable):
    """Names the classes of a type's static info and updates."""

    static_info_class: str = "Persistable"
    update_class: str = "Persistable"


def packed(record: Persistable) -> tuple[str, str]:
    """The name of its class and its bytes, as text."""
    return _name(type(record)), record.to_bytes().decode("latin-1")


def unpacked(records: Sequence[Sequence[str]]) -> list[Persistable]:
    """A record's class is looked up among those that this process has defined, and is never imported."""
    classes = {_short(_name(each)): each for each in _family(Persistable)} if records else {}
    return [classes.get(_short(kind), Persistable).from_bytes(data.encode("latin-1")) for kind, data in records]


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _short(name: str) -> str:
    """sparktrain's own classes may be in another file than when a checkpoint was written."""
    return name.rpartition(".")[2] if name.startswith("sparktrain.") else name


def _family(kind: type[Persistable]) -> Iterator[type[Persistable]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


Records = Persistable | Iterable[Persistable]


class StatsStorageRouter(ABC):
    """Takes one record or many. The one given to a fit stays on the driver, and gets each record once."""

    @abstractmethod
    def put_storage_meta_data(self, records: Records) -> None: ...

    @abstractmethod
    def put_static_info(self, records: Records) -> None: ...

    @abstractmethod
    def put_update(self, records: Records) -> None: ...


class StatsStorage(StatsStorageRouter):
    """Keeps records in the lists ``meta_data``, ``static_info`` and ``updates``, and answers queries about them.

    A query takes any of ``run_id``, ``type_id`` and ``worker_id`` as keywords.
    """

    def __init__(self) -> None:
        self.meta_data: list[Persistable] = []
        self.static_info: list[Persistable] = []
        self.updates: list[Persistable] = []
        self._subscribers: list[Callable[[str, Persistable], None]] = []

    def put_storage_meta_data(self, records: Records) -> None:
        self._put("meta_data", records)

    def put_static_info(self, records: Records) -> None:
        self._put("static_info", records)

    def put_update(self, records: Records) -> None:
        self._put("updates", records)

    def _put(self, kind: str, records: Records) -> None:
        for record in [records] if isinstance(records, Persistable) else records:
            getattr(self, kind).append(record)
            for subscriber in self._subscribers:
                subscriber(kind, record)

    def subscribe(self, subscriber: Callable[[str, Persistable], None]) -> None:
        """Call ``subscriber`` with the name of the list and the record, for each new record."""
        self._subscribers.append(subscriber)

    def unsubscribe(self, subscriber: Callable[[str, Persistable], None]) -> None:
        self._subscribers.remove(subscriber)

    def run_ids(self) -> list[str]:
        return list(dict.fromkeys(record.run_id for record in self._all()))

    def worker_ids(self, **keys: str | int) -> list[int]:
        return sorted({record.worker_id for record in _matching(self._all(), keys)})

    def updates_after(self, timestamp: float, **keys: str | int) -> list[Persistable]:
        later = [record for record in _matching(self.updates, keys) if record.timestamp > timestamp]
        return sorted(later, key=lambda record: record.timestamp)

    def latest_update(self, **keys: str | int) -> Persistable | None:
        return max(reversed(_matching(self.updates, keys)), key=lambda record: record.timestamp, default=None)

    def _all(self) -> list[Persistable]:
        return self.meta_data + self.static_info + self.updates


def _matching(records: list[Persistable], keys: dict[str, str | int]) -> list[Persistable]:
    return [record for record in records if all(getattr(record, key) == value for key, value in keys.items())]


def _from_numpy(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(
            f"A record holds a {type(value).__name__}, which JSON cannot. Convert it, or override to_bytes."
        )
    return value.tolist()
