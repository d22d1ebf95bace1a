"""A model's metrics for each value of a column."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.columns.categories import comparable
from sparktrain.data.heads.queries import QueryHead, starts_of
from sparktrain.data.shards.splitting import groups_of
from sparktrain.errors import DataError
from sparktrain.inference.predictor import Predictor, Task
from sparktrain.training.evaluation import Evaluation

if TYPE_CHECKING:
    import pandas as pd

_MOST_SEGMENTS = 1000


@dataclass(frozen=True, eq=False)
class Segments:
    column: str
    evaluations: dict[Hashable, Evaluation]

    @classmethod
    def of(cls, predictor: Predictor, batches: Iterable[pa.RecordBatch], task: Task) -> Segments:
        assert predictor.by is not None
        whole, head = cls(predictor.by, {}), predictor.encoder.labels[0]
        for batch in predictor.cut_labelled(batches):
            if pa.types.is_nested(kind := batch[whole.column].type):
                raise DataError(f"The by column {whole.column!r} is {kind}. Name a column with one value in each row.")
            coded = pc.dictionary_encode(comparable(whole.column, batch[whole.column]), null_encoding="encode")
            values, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
            whole._require_few(len(values))
            if isinstance(head, QueryHead) and not set(starts_of(codes)) <= set(starts_of(head.hashes(batch))):
                raise DataError(
                    f"The by column {whole.column!r} has several values within a query, and a query is scored as a "
                    "whole. Name a column that describes the query."
                )
            parts = {values[code]: predictor.evaluate([batch.take(rows)], task) for code, rows in groups_of(codes)}
            whole = whole.merge(cls(whole.column, parts))
        return whole

    def _require_few(self, segments: int) -> None:
        if segments > _MOST_SEGMENTS:
            raise DataError(
                f"The by column {self.column!r} has more than {_MOST_SEGMENTS:,} different values, the limit for "
                "segments. Group them into fewer, as by rounding."
            )

    def merge(self, other: Segments) -> Segments:
        mine = self.evaluations
        both = mine | {value: mine.get(value, Evaluation()).merge(own) for value, own in other.evaluations.items()}
        self._require_few(len(both))
        return Segments(self.column, both)

    def to_pandas(self) -> pd.DataFrame:
        """The values rise, and null comes last. A segment whose rows weigh nothing has only their number."""
        import pandas as pd

        if not any(own.weight for own in self.evaluations.values()):
            Evaluation(sum(own.rows for own in self.evaluations.values())).require_rows()
        values = sorted(self.evaluations, key=lambda value: (value is None, value))
        found = [
            own.metrics() if own.weight else {"examples": own.rows} for own in map(self.evaluations.__getitem__, values)
        ]
        table = pd.DataFrame(found).drop(columns="confusion_matrix", errors="ignore")
        if self.column in table:
            raise DataError(f"The by column {self.column!r} has the name of a metric. Rename it.")
        table.insert(0, self.column, pd.Series(values, dtype=object if None in values else None))
        return table
