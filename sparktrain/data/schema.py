"""Chooses each column's encoding from its type and the user's options, before any row is read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import pyarrow as pa

from sparktrain import checks
from sparktrain.data import vectors
from sparktrain.data.categories import DEFAULT_HASH_BUCKETS, CategoryFeature, HashedFeature, is_text, is_word_list
from sparktrain.data.encoder import ClassWeight, Encoder
from sparktrain.data.features import Feature, NumberFeature, VectorFeature
from sparktrain.data.labels import ClassLabels, Targets, not_numeric
from sparktrain.data.limits import MAX_HASH_BUCKETS
from sparktrain.data.normalize import AutoNormalizer, Normalizer, for_targets, normalizer_for
from sparktrain.data.times import TimeFeature, is_time
from sparktrain.errors import DataError

Names = str | Sequence[str]
HashFeatures = bool | int | Names | Mapping[str, int] | None


@dataclass(frozen=True, kw_only=True)
class ColumnOptions:
    """The arguments of ``fit`` that say how to read the table."""

    features: Names | None
    label: Names
    sample_weight: str | None = None
    class_weight: ClassWeight = None
    normalize: str | Normalizer = "auto"
    normalize_target: str | Normalizer = "auto"
    categorical: Names | None = None
    hash_features: HashFeatures = None


def require_columns(present: Sequence[str], wanted: Iterable[str], role: str, frame: str = "the frame") -> None:
    for name in wanted:
        if name not in present:
            raise DataError(
                f"{role} {name!r} is not in {frame}.{checks.closest(name, present)} "
                f"Its columns are {checks.listing(present)}."
            )
        if present.count(name) > 1:
            raise DataError(f"{role} {name!r} is in {frame} {present.count(name)} times. Rename or drop the others.")


def plan_encoder(
    schema: pa.Schema, options: ColumnOptions, *, is_classifier: bool, has_intercept: bool, time_zone: str = "UTC"
) -> Encoder:
    """An encoder that is ready to read the training rows."""
    labels = _names("label", options.label)
    require_columns(schema.names, labels, "The label column")
    weights = [] if options.sample_weight is None else [options.sample_weight]
    for name in weights:
        _require_weights(schema, name)
    if options.features is None:
        names = [name for name in schema.names if name not in (*labels, *weights)]
    else:
        names = _names("features", options.features)
    if not names:
        raise DataError(f"The frame has no feature columns, only {checks.listing(schema.names)}. Add at least one.")
    require_columns(schema.names, names, "The feature column")
    # A vector may be its own target, as in an autoencoder.
    if both := [name for name in labels if name in names and not vectors.is_vector(schema.field(name).type)]:
        raise DataError(f"Column {both[0]!r} is the label, and is in features too. Leave it out of features.")

    types = {name: schema.field(name).type for name in names}
    categorical = [] if options.categorical is None else _names("categorical", options.categorical, may_be_empty=True)
    require_columns(names, categorical, "The categorical column", "the features")
    hashed = _buckets(options.hash_features, {name: kind for name, kind in types.items() if name not in categorical})
    require_columns(names, hashed, "The hash_features column", "the features")
    if twice := [name for name in categorical if name in hashed]:
        raise ValueError(f"Column {twice[0]!r} is in both categorical and hash_features. Keep it in one of them.")

    normalizer = normalizer_for("normalize", options.normalize)
    if isinstance(normalizer, AutoNormalizer) and not has_intercept:
        normalizer = replace(normalizer, centre=False)  # Centring would add an intercept in all but name.
    return Encoder(
        features=[
            _feature(name, kind, name in categorical, hashed.get(name), time_zone) for name, kind in types.items()
        ],
        labels=_classes(schema, labels, options) if is_classifier else _targets(schema, labels, options, has_intercept),
        normalizer=normalizer,
        weight_column=options.sample_weight,
    )


def require_like_training(encoder: Encoder, schema: pa.Schema, frame: str, *, labelled: bool) -> None:
    """Check a frame for scoring by its schema: it has the encoder's columns, with types that they can be read from."""
    require_columns(schema.names, encoder.feature_columns, "The feature column", frame)
    for feature in encoder.features:
        feature.require_type(schema.field(feature.column).type)
    if labelled:
        require_columns(schema.names, encoder.labels.columns, "The label column", frame)
        if encoder.weight_column is not None:
            _require_weights(schema, encoder.weight_column)


def _require_weights(schema: pa.Schema, name: str) -> None:
    checks.instance("sample_weight", name, str, "the name of a column")
    require_columns(schema.names, [name], "The sample_weight column")
    if not vectors.is_number(kind := schema.field(name).type):
        raise DataError(f"The sample_weight column {name!r} is {kind}, but weights must be numbers. Cast it.")


def _names(option: str, value: Names, *, may_be_empty: bool = False) -> list[str]:
    is_listed = isinstance(value, Iterable) and not isinstance(value, str | Mapping) and hasattr(type(value), "__len__")
    names: list[Any] = list(value) if is_listed else [value]
    if not all(isinstance(name, str) for name in names) or not (names or may_be_empty):
        raise TypeError(f"{option} must be a column's name or a list of names, but it is {value!r:.80}.")
    if repeated := [name for name in set(names) if names.count(name) > 1]:
        raise ValueError(f"{option} names {repeated[0]!r} more than once. Name each column once.")
    return list(map(str, names))


def _buckets(option: HashFeatures, types: Mapping[str, pa.DataType]) -> dict[str, int]:
    """The number of buckets for each column to hash."""
    if option is None or option is False:
        return {}
    if isinstance(option, int | Integral):
        texts = [name for name, kind in types.items() if is_text(kind) or is_word_list(kind)]
        if not texts:
            raise ValueError(
                f"hash_features={option} hashes the string columns, but the features have none. "
                "Name the columns to hash, as in hash_features=['user'], or leave the option out."
            )
        option = dict.fromkeys(texts, DEFAULT_HASH_BUCKETS if option is True else option)
    elif not isinstance(option, Mapping):
        option = dict.fromkeys(_names("hash_features", option, may_be_empty=True), DEFAULT_HASH_BUCKETS)
    return {
        name: checks.whole_number("The buckets in hash_features", buckets, least=2, most=MAX_HASH_BUCKETS)
        for name, buckets in option.items()
    }


def _feature(name: str, kind: pa.DataType, is_coded: bool, buckets: int | None, time_zone: str) -> Feature:
    if buckets is not None:
        if not (is_text(kind) or is_word_list(kind) or pa.types.is_integer(kind)):
            raise DataError(
                f"Column {name!r} is {kind}, but hash_features takes strings, arrays of strings and whole numbers. "
                "Cast it to a string."
            )
        return HashedFeature(column=name, buckets=buckets, holds_text=not pa.types.is_integer(kind))
    if is_coded and (pa.types.is_nested(kind) or pa.types.is_null(kind)):
        raise DataError(f"Column {name!r} is {kind}, but a category is a single value. Leave it out of categorical.")
    if is_coded or is_text(kind):
        return CategoryFeature(column=name, holds_text=is_text(kind))
    if vectors.is_number(kind):
        return NumberFeature(column=name)
    if vectors.is_vector(kind):
        return VectorFeature(column=name)
    if is_time(kind):
        return TimeFeature(column=name, has_clock=pa.types.is_timestamp(kind), time_zone=time_zone)
    remedy = f"Pass hash_features=[{name!r}]" if is_word_list(kind) else "Turn it into numbers, strings or an array"
    raise DataError(
        f"Column {name!r} is {kind}, which is not a feature as it is. {remedy}, or leave it out of features."
    )


def _classes(schema: pa.Schema, names: list[str], options: ColumnOptions) -> ClassLabels:
    if len(names) > 1 or pa.types.is_nested(schema.field(names[0]).type):
        raise DataError(
            f"A classifier needs one label column with one value a row, but label={options.label!r} gives several. "
            "Give each row's class itself, not a one-hot vector; for several numeric targets, use a regressor."
        )
    if isinstance(options.class_weight, Mapping):
        for value, weight in options.class_weight.items():
            checks.number(f"class_weight[{value!r}]", weight)
    elif options.class_weight not in (None, "balanced"):
        raise ValueError(f'class_weight must be "balanced" or a dict by class, but it is {options.class_weight!r}.')
    if not (checks.is_auto(options.normalize_target) or options.normalize_target == "none"):
        raise ValueError("normalize_target is for regression, but the model is a classifier. Leave the option out.")
    return ClassLabels(columns=names)


def _targets(schema: pa.Schema, names: list[str], options: ColumnOptions, has_intercept: bool) -> Targets:
    if options.class_weight is not None:
        raise ValueError("class_weight is for classifiers, but the model is a regression. Use sample_weight.")
    kinds = [schema.field(name).type for name in names]
    for name, kind in zip(names, kinds, strict=True):
        if not (vectors.is_number(kind) or vectors.is_vector(kind)):
            raise not_numeric(name, kind)
    choice = options.normalize_target
    if checks.is_auto(choice):
        choice = "standard" if has_intercept else AutoNormalizer(centre=False)
        choice = "none" if options.normalize == "none" else choice
    normalizer = for_targets("normalize_target", normalizer_for("normalize_target", choice))
    return Targets(columns=names, normalizer=normalizer, is_scalar=len(names) == 1 and vectors.is_number(kinds[0]))
