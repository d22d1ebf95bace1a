"""Gives the command line's DATA the column names and types that a fit or a model needs."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import cached_property

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import NumericType, StringType

from sparktrain import checks
from sparktrain.cli.messages import say
from sparktrain.cli.readers.column_types import TextColumns, Wanted
from sparktrain.cli.readers.layout import name_key
from sparktrain.cli.readers.sources import read_source
from sparktrain.cli.readers.spellings import Known, categories, is_free_text, settled
from sparktrain.data.arrow import is_text
from sparktrain.data.columns.ids import IdColumn
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.limits import MAX_CATEGORIES
from sparktrain.data.sql_types import paths
from sparktrain.data.sql_types.collations import COLLATION
from sparktrain.errors import DataError, option
from sparktrain.spark.frames import arrow_schema, column


class Table:
    """DATA. The types of text columns are inferred only for CSV and JSON lines.

    Attributes:
        columns: The names of DATA's own columns.
        frame: Those columns as they were read, and each field of a struct as one more, named by its path.
    """

    def __init__(self, spark: SparkSession, data: str, expected: Sequence[str], args: Namespace) -> None:
        self._args = Namespace(**vars(args), shown=data)
        self.frame, self.format, self._args.sep = read_source(spark, data, expected, self._args)
        self.columns, self._schema = self.frame.columns, arrow_schema(self.frame)
        if fields := self._schema.names[len(self.columns) :]:
            self.frame = self.frame.select("*", *(F.col(path).alias(path) for path in fields))
        is_text_format = self.format in ("csv", "json")
        for name in ("columns", "sep", "skip_rows", *(() if is_text_format else ("decimal", "date_format"))):
            if self.format != "csv" and getattr(args, name):
                say(f"warning: {option(name).flags} does not apply to {data}, which is read as {self.format}")
        self._untyped = [
            field.name for field in self.frame.schema if is_text_format and isinstance(field.dataType, StringType)
        ]

    @cached_property
    def _texts(self) -> TextColumns:
        return TextColumns(self.frame, self._untyped, self._args)

    def own_name(self, name: str, role: str) -> str:
        """Return the table's spelling of a column's name, which may differ in letter case and spaces."""
        present = self.frame.columns
        found = [name] if name in present else [own for own in present if name_key(own) == name_key(name)]
        if len(found) != 1:
            remedy = " If those are not its names, pass --columns or --sep." if self.format == "csv" else ""
            raise DataError(
                f"{role} {name!r} is not in {self._args.shown}.{checks.closest(name, present)} "
                f"Its columns are {checks.listing(present)}.{remedy}"
            )
        return found[0]

    def leaves(self, names: Sequence[str]) -> list[str]:
        """Replace each struct among the names with its fields."""
        return paths.leaves(self._schema, names)

    def typed(self, name: str, wanted: Wanted) -> Column:
        """Return the column with its type inferred if it has none yet, and with each ``--null-value`` as null."""
        if name in self._untyped:
            return self._texts.typed(name, wanted)
        kind, nulls = self.frame.schema[name].dataType, self._args.null_value
        if isinstance(kind, NumericType):
            nulls = [float(marker) for marker in nulls if re.fullmatch(r"-?\d+\.?\d*", marker)]
        is_marked = nulls and isinstance(kind, NumericType | StringType)
        return F.when(~column(name).isin(nulls), column(name)) if is_marked else column(name)

    def select(
        self,
        columns: Mapping[str, tuple[str, Wanted]],
        known: Mapping[str, Known | None],
        extra: Sequence[Column] = (),
    ) -> DataFrame:
        """Select typed columns, and settle the spellings of their categories.

        ``columns`` maps each new name to the table's name and the wanted type. ``known`` is as in ``settled``.
        """
        frame = self.frame.select(*(self.typed(*source).alias(name) for name, source in columns.items()), *extra)
        schema = frame.schema
        texts = [name for name in known if columns[name][0] in self._untyped and schema[name].dataType == StringType()]
        return settled(frame, {name: known[name] for name in texts}, self._args)

    def for_model(self, encoder: Encoder, *, labelled: bool, extra: Sequence[Column] = ()) -> DataFrame:
        """Select the model's columns, with the types and spellings that they had in training."""
        wanted: dict[str, Wanted] = {}
        values: dict[str, pa.Array | None] = {}
        collations: dict[str, str | None] = {}
        for feature in encoder.features:
            takes_text = getattr(feature, "holds_text", False)
            values[feature.column] = getattr(feature, "categories", None)
            collations[feature.column] = getattr(feature, "collation", None)
            if isinstance(feature, IdColumn) and feature.vocabulary and len(feature.vocabulary) <= MAX_CATEGORIES:
                values[feature.column] = feature.vocabulary.ids
            kinds: dict[str, Wanted] = {"time": "time", "category": "any", "id": "any"}
            wanted[feature.column] = "text" if takes_text else kinds.get(feature.kind, "number")
        if encoder.exposure is not None:
            wanted.setdefault(encoder.exposure, "number")
        if labelled and encoder.query is not None:
            wanted.setdefault(encoder.query, "any")
        if labelled and encoder.events and encoder.order is not None:
            wanted.setdefault(encoder.order, "time" if encoder.events.is_dated else "number")
        for labels in encoder.heads.values() if labelled else ():
            for name in labels.columns:
                values[name] = classes = getattr(labels, "classes", None)
                collations[name] = getattr(labels, "collation", None)
                wanted[name] = "number" if classes is None else "text" if is_text(classes.type) else "infer"
        columns = {name: (self.own_name(name, "The model's column"), kind) for name, kind in wanted.items()}
        known = {
            name: Known(trained.drop_null().to_pylist(), collations[name])
            for name, trained in values.items()
            if trained is not None and wanted[name] == "text"
        }
        return self.select(columns, known, extra)

    def like(self, training: DataFrame, optional: str | None) -> DataFrame:
        """Select the columns of ``training``, with its types and spellings. The column ``optional`` may be absent."""
        kinds: dict[str, Wanted] = {"string": "text", "date": "time", "timestamp": "time"}
        present = set(map(name_key, self.frame.columns))
        columns = {
            name: (self.own_name(name, "The training column"), kinds.get(kind, "number"))
            for name, kind in training.dtypes
            if name != optional or name_key(name) in present
        }
        texts = [name for name, (own, kind) in columns.items() if kind == "text" and own in self._untyped]
        values = categories(training, [name for name in texts if name not in self._args.hash_features])
        known = {
            name: Known(list(counts), training.schema[name].metadata.get(COLLATION))
            for name, counts in values.items()
            if not is_free_text(counts)
        }
        return self.select(columns, known)
