"""The report's account of which columns matter, and how."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.inference import importance, shapley
from sparktrain.inference.predictor import BASE_VALUE, Predictor, Task
from sparktrain.report import plots
from sparktrain.report.markup import Markup, note, tag

_MOST_COLUMNS, _MOST_SHOWN, _MOST_EFFECTS, _MOST_POINTS = 200, 20, 3, 500


def can_show(predictor: Predictor) -> bool:
    """A ranker's loss needs whole queries, which a sample of rows lacks."""
    encoder, columns = predictor.encoder, predictor.encoder.feature_columns
    return (
        shapley.is_possible(encoder)
        and encoder.query is None
        and 1 < len(columns) <= _MOST_COLUMNS
        and BASE_VALUE not in columns
    )


def section(predictor: Predictor, rows: pa.RecordBatch) -> Iterator[Markup]:
    columns = predictor.encoder.feature_columns
    rises = importance.rises(rows, predictor, [rows], Task()).by_column(columns)
    yield tag("h2", "Columns")
    yield note(f"How far the loss rises when a column is shuffled, on {len(rows):,} rows.")
    yield Markup(plots.svg(plots.importance(dict(list(rises.items())[:_MOST_SHOWN]))))

    rows = rows.slice(0, _MOST_POINTS)
    shares = {name: arrow.from_lists(lists) for (_, name), lists in predictor.scores([rows], ["explanation"]).items()}
    top = [name for name in rises if shares[name].ndim == 1 and not pa.types.is_nested(rows[name].type)]
    if effects := {name: (_values(rows[name]), shares[name]) for name in top[:_MOST_EFFECTS]}:
        labels, is_log = predictor.encoder.class_labels, predictor.encoder.labels[0].has_log_link
        what = f"the log-odds of {labels.values[1]}" if labels else "the prediction" + "'s logarithm" * bool(is_log)
        yield note(f"What the top columns add to {what}.")
        yield Markup(plots.svg(plots.effects(effects)))


def _values(column: pa.Array) -> np.ndarray:
    """Numbers to plot, or names to show. A report is passed around, so it names no value that only one row has."""
    if arrow.is_number(column.type) and not pa.types.is_boolean(column.type):
        return arrow.to_float64(column)
    counts = Counter(names := ["null" if value is None else str(value) for value in column.to_pylist()])
    return np.array([name if counts[name] > 1 else "(rare values)" for name in names], object)
