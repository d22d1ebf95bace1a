"""Training on from a fitted model, whose columns, encoding, weights, calibration and thresholds are kept."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pyarrow as pa

from sparktrain.api.fitted_model import FittedModel
from sparktrain.data.columns.base import Column
from sparktrain.data.columns.categories import CategoryColumn
from sparktrain.data.columns.ids import IdColumn
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.head_planning import check_class_weight
from sparktrain.data.encoding.schema import ColumnOptions, Needs, require_like_training
from sparktrain.data.text.column import TextColumn
from sparktrain.serialization import serialize

_DEFAULTS = ColumnOptions(features=None, label="label")
_FIXED = (
    "features",
    "label",
    "normalize",
    "normalize_target",
    "categorical",
    "hash_features",
    "exposure",
    "query",
    "order",
)


def columns(fitted: FittedModel, given: ColumnOptions) -> ColumnOptions:
    """The fitted model's columns. An option that fixes the encoding may be repeated, but not changed."""
    fitted.model.require_trainable()
    encoder = fitted.encoder
    features = [encoder.events.query, *encoder.feature_columns] if encoder.events else encoder.feature_columns
    earlier = {**fitted.config, "features": features, "label": encoder.label_columns}
    for name in _FIXED:
        value = getattr(given, name)
        if name == "features" and value is not None and encoder.struct_fields:
            value = encoder.leaves(_names(value))
        if value is None or value is getattr(_DEFAULTS, name) or _names(value) == [getattr(_DEFAULTS, name)]:
            continue
        if _names(getattr(value, "name", value) if name.startswith("normalize") else value) != _names(
            earlier.get(name)
        ):
            raise ValueError(
                f"A warm start keeps the fitted model's encoding, whose {name} is {earlier.get(name)!r:.200} and not "
                f"{value!r:.200}. Leave {name} out, and give the new data the earlier column names."
            )
    _require_same_balance(fitted, given)
    roles = {name: getattr(encoder, name) for name in ("exposure", "query", "order")}
    return replace(given, features=encoder.given_columns, label=encoder.label_columns or None, **roles)


def _require_same_balance(fitted: FittedModel, given: ColumnOptions) -> None:
    """Class weights shift all the probabilities, from which a calibration and thresholds were chosen."""
    kept = [name for name in ("calibration", "thresholds") if getattr(fitted, name) is not None]
    if kept and (fitted.encoder.class_weights is None) != (given.class_weight is None):
        had, remedy = ("with", "Pass it again") if given.class_weight is None else ("without", "Leave it out")
        raise ValueError(
            f"A warm start keeps the fitted model's {' and '.join(kept)}, chosen after a fit {had} class_weight. "
            f"{remedy}, or start from dataclasses.replace(fitted, {', '.join(f'{name}=None' for name in kept)})."
        )


def _names(option: Any) -> list[Any]:
    """The option's values in order, however they are grouped."""
    if isinstance(option, dict):
        return [name for each in option.values() for name in _names(each)]
    if isinstance(option, str) or not hasattr(option, "__len__"):
        return [serialize(option, {}, strict=False)]
    return list(option)


def encoder(fitted: FittedModel, schema: pa.Schema, given: ColumnOptions, needs: Needs) -> Encoder:
    """Weights belong to the data, so they are those of this fit."""
    kept = replace(fitted.encoder, weight_column=given.sample_weight)
    require_like_training(kept, schema, "the training data", labelled=True)
    if given.class_weight is not None:
        check_class_weight(given.class_weight, list(kept.labels))
    coded = _names(fitted.config.get("categorical"))

    def reader(feature: Column) -> Column:
        return _reader(feature, needs, coded) if feature.column in schema.names else feature

    inputs = [part.for_warm_start(list(map(reader, part.features))) for part in kept.inputs]
    return replace(kept, inputs=inputs).reading_row_ids(schema.names)


def _reader(feature: Column, needs: Needs, categorical: list[str]) -> Column:
    """New rows may show that a column's categories are free text, or that what seemed a row id repeats."""
    may_grow, was_left_out = not (needs.takes_named_tensors or needs.is_keyed), feature.is_left_out
    if not (may_grow and isinstance(feature, CategoryColumn) and feature.holds_text) or feature.column in categorical:
        return feature if was_left_out else _whole_reader(feature, needs)
    if was_left_out:
        feature = CategoryColumn(column=feature.column, categories=feature.categories, collation=feature.collation)
    whole: Any = _whole_reader(feature, needs)
    return TextColumn(column=feature.column, whole=whole, token_weight=needs.token_weight, was_left_out=was_left_out)


def _whole_reader(feature: Column, needs: Needs) -> Column:
    """New rows may bring so many categories that they become ids."""
    if not (isinstance(feature, CategoryColumn) and needs.ids and needs.ids.most_flags):
        return feature
    limits = {"min_count": needs.ids.min_count, "most_flags": max(needs.ids.most_flags, feature.width)}
    return IdColumn(column=feature.column, missing=feature.missing, reader=feature, **limits)  # type: ignore[arg-type]
