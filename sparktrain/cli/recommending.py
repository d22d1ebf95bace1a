"""``sparktrain recommend``, and how ``sparktrain train`` reads a log of events."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession

from sparktrain.api.loading import load
from sparktrain.cli.output import output_for
from sparktrain.cli.readers.column_types import Wanted
from sparktrain.cli.readers.layout import name_key
from sparktrain.cli.readers.tables import Table
from sparktrain.cli.session import spark_session
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.schema import ColumnOptions
from sparktrain.inference.recommending.kinds import kind_for


def events(spark: SparkSession, args: Namespace) -> tuple[Table, DataFrame, ColumnOptions]:
    """The columns that the flags name, and no others."""
    table = Table(spark, args.data, [args.user, args.item], args)
    user, item, order, weight = (
        getattr(args, flag) and table.own_name(getattr(args, flag), f"The --{flag.replace('_', '-')} column")
        for flag in ("user", "item", "order", "sample_weight")
    )
    descriptions, coded = (
        [table.own_name(name, f"The --{flag} column") for name in getattr(args, flag) or ()]
        for flag in ("describe", "categorical")
    )
    wanted: dict[str, Wanted] = {name: "infer" for name in (*descriptions, order, weight) if name}
    wanted.update(dict.fromkeys([user, item, *coded], "any"))
    frame = table.select({name: (name, kind) for name, kind in wanted.items()}, dict.fromkeys([item, *descriptions]))
    options = ColumnOptions(features=[user, item, *descriptions], label=None, order=order, sample_weight=weight)
    return table, frame, replace(options, categorical=coded or None)


def recommend(args: Namespace) -> None:
    with spark_session(args) as spark:
        output, fitted = output_for(spark, args), load(args.saved)
        (user, item), encoder = kind_for(fitted.predictor)(fitted.predictor, args.top).columns, fitted.encoder
        table = Table(spark, args.data, [user, item], args)
        if encoder.events:
            weights = [name for name in [encoder.weight_column] if name and _has(table, name)]
            extra = [table.typed(table.own_name(name, "The weight column"), "number").alias(name) for name in weights]
            frame = table.for_model(_reading(encoder, [item]), labelled=True, extra=extra)
        else:
            frame = table.for_model(_reading(encoder, [user, item][: 1 + args.exclude_history]), labelled=False)
        items = None
        if args.items:
            listed = Table(spark, args.items, [item], args)
            descriptions = [name for name in encoder.feature_columns[1:] if encoder.events and _has(listed, name)]
            items = listed.for_model(_reading(encoder, [item, *descriptions]), labelled=False)
        history, exclude = frame if encoder.events else None, frame if args.exclude_history else None
        output.write(fitted.recommend(frame, args.top, history=history, exclude=exclude, items=items))
    print(args.out)


def _has(table: Table, name: str) -> bool:
    return name_key(name) in map(name_key, table.frame.columns)


def _reading(encoder: Encoder, columns: list[str]) -> Encoder:
    """An encoder with only those features, by which to read a table."""
    features = [feature for feature in encoder.features if feature.column in columns]
    return replace(encoder, inputs=[replace(encoder.inputs[0], features=features)])
