"""``sparktrain evaluate`` and ``sparktrain predict``."""

from __future__ import annotations

import uuid
from argparse import Namespace

from pyspark.sql import functions as F

from sparktrain.api.fitted_model import FittedModel
from sparktrain.api.loading import load
from sparktrain.cli import results
from sparktrain.cli.output import output_for
from sparktrain.cli.readers.layout import name_key
from sparktrain.cli.readers.tables import Table
from sparktrain.cli.session import spark_session
from sparktrain.errors import DataError
from sparktrain.spark.frames import column
from sparktrain.storage.folders import is_uri


def _load_early(args: Namespace) -> FittedModel | None:
    """Load a local model before Spark starts, so that a bad path fails quickly. A URI needs the session."""
    return None if is_uri(args.saved) else load(args.saved, trust=args.trust)


def evaluate(args: Namespace) -> None:
    results.check_report(args)
    fitted = _load_early(args)
    with spark_session(args) as spark:
        fitted = fitted or load(args.saved, trust=args.trust)
        table = Table(spark, args.data, fitted.encoder.columns, args)
        by = args.by and table.own_name(args.by, "The --by column")
        as_read = [name for name in fitted.encoder.columns if by and name_key(name) == name_key(by)]
        extra = [table.typed(by, "any").alias(by)] if by and not as_read else []
        frame, by = table.for_model(fitted.encoder, labelled=True, extra=extra), as_read[0] if as_read else by
        if args.report:
            fitted.report(args.report, frame, by=by)
        found = fitted.evaluate(frame, by=by)
    if by:
        results.show_table(found, as_json=args.json)
    else:
        results.show(found, as_json=args.json)


def predict(args: Namespace) -> None:
    fitted = _load_early(args)
    with spark_session(args) as spark:
        output = output_for(spark, args)
        fitted = fitted or load(args.saved, trust=args.trust)
        table = Table(spark, args.data, fitted.encoder.input_columns, args)

        # The input's columns ride along under other names, since the model reads its own in their training types.
        prefix, names = uuid.uuid4().hex, table.columns
        gets_types = table.format == "csv" != output.format
        kept = [table.typed(name, "any") if gets_types else column(name) for name in names]
        extra = [expression.alias(f"{prefix}_{at}") for at, expression in enumerate(kept)]
        frame = table.for_model(fitted.encoder, labelled=False, extra=extra)
        scored = fitted.transform(frame, prediction_column=f"{prefix}_a", probability_column=f"{prefix}_b")

        columns = [(name, F.col(f"{prefix}_{at}")) for at, name in enumerate(names)]
        columns.append((args.prediction_column, F.col(f"{prefix}_a")))
        if f"{prefix}_b" in scored.columns:
            name, probabilities = args.probability_column, F.col(f"{prefix}_b")
            if output.format == "csv" and fitted.encoder.label_names is None:
                labels = list(map(str, fitted.classes))
                if len(set(map(str.lower, labels))) < len(labels):  # Spark's names ignore letter case.
                    labels = [f"{at}_{label}" for at, label in enumerate(labels)]
                columns += [(f"{name}_{label}", probabilities[at]) for at, label in enumerate(labels)]
            else:
                columns.append((name, probabilities))
        taken = [name.lower() for name, _ in columns]
        if twice := [name for name, _ in columns[len(names) :] if taken.count(name.lower()) > 1]:
            raise DataError(
                f"The output would have two columns named {twice[0]!r}. "
                "Choose another name with --prediction-column or --probability-column."
            )
        output.write(scored.select([expression.alias(name) for name, expression in columns]))
    print(args.out)
