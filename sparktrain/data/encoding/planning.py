"""Chooses each column's encoding from its type and the user's options, before any row is read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import pyarrow as pa

from sparktrain import checks
from sparktrain.data import arrow
from sparktrain.data.arrow import is_text, is_word_list
from sparktrain.data.columns.base import Choice, Column, IdNeeds
from sparktrain.data.columns.clock import is_time
from sparktrain.data.columns.hashing import DEFAULT_HASH_BUCKETS
from sparktrain.data.columns.ids import IdColumn
from sparktrain.data.columns.kinds import column_for
from sparktrain.data.columns.numbers import NumberColumn
from sparktrain.data.columns.outliers import Outliers
from sparktrain.data.columns.raw import RawColumn
from sparktrain.data.columns.vectors import VectorColumn
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.head_planning import (
    named_heads,
    no_heads,
    plan_heads,
    require_exposure,
    require_query,
    tensor_column,
)
from sparktrain.data.encoding.inputs import Input
from sparktrain.data.encoding.layouts import layouts_of
from sparktrain.data.encoding.preprocessing import RAW, Preprocess, Preprocessed, augments
from sparktrain.data.encoding.schema import (
    ColumnOptions,
    HashFeatures,
    Names,
    Needs,
    by_name,
    column_names,
    require_columns,
    require_weights,
)
from sparktrain.data.heads.events import Events
from sparktrain.data.limits import MAX_HASH_BUCKETS, MAX_KEYS, USE_A_SERVER
from sparktrain.data.normalize import AutoNormalizer, FeaturewiseNormalizer, NoNormalizer, Normalizer, normalizer_for
from sparktrain.data.sql_types import paths
from sparktrain.data.sql_types.collations import collation_of
from sparktrain.errors import DataError


def plan_encoder(schema: pa.Schema, options: ColumnOptions, needs: Needs, time_zone: str = "UTC") -> Encoder:
    """An encoder that is ready to read the training rows."""
    for option in ("features", "label"):
        if isinstance(given := getattr(options, option), Mapping):
            if not needs.takes_named_tensors:
                raise TypeError(f"{option} is a dict, which only a TorchModel takes. Pass a name or a list of names.")
            column_names(f"The keys of {option}", list(given))
    if needs.task == Events.task:
        return _of_events(schema, options, needs, time_zone)
    if options.order is not None:
        raise ValueError("order is for a HistoryRecommender. Use that, or leave order out.")
    heads = named_heads(schema, options, needs)
    labels = [name for given in heads.values() for name in column_names("label", given)]
    require_columns(schema.names, labels, "The label column")
    if options.sample_weight is not None:
        require_weights(schema, options.sample_weight)
    if options.exposure is not None:
        require_exposure(schema, options.exposure, labels, needs)
    require_query(schema, options.query, labels, needs)

    reserved = [*labels, options.sample_weight, options.exposure, options.query]
    columns = [field.name for field in schema if paths.parent_of(field) is None]
    others = [name for name in columns if name not in reserved]
    inputs = by_name(options.features)
    groups = [others if given is None else column_names("features", given) for given in inputs.values()]
    require_columns(schema.names, [name for group in groups for name in group], "The feature column")
    is_raw = [needs.preprocess is not None and key in (None, RAW) for key in inputs]
    if needs.preprocess is not None and not any(is_raw):
        raise TypeError(
            f"features is a dict, so it must say which columns preprocess gets. Put them under the key {RAW!r}, as in "
            f'features={{{RAW!r}: ["text"], "table": ["age", "city"]}}, or pass a list of just those columns.'
        )
    # A struct stands for its fields, but for those that have another role. For preprocess it stays whole, unless the
    # function would then get the label in it.
    stays_whole = options.features is not None or set(labels) <= set(columns)
    groups = [
        group
        if raw and stays_whole
        else [name for name in paths.leaves(schema, group) if name in group or name not in reserved]
        for group, raw in zip(groups, is_raw, strict=True)
    ]
    names = [name for group in groups for name in group]
    if not all(groups):
        raise DataError(f"The frame has no feature columns, only {checks.listing(schema.names)}. Add at least one.")
    require_columns(schema.names, names, "The feature column")
    struct_fields = [name for name in (*names, *reserved) if name is not None and name not in columns]
    # An array may be its own target, as in an autoencoder.
    if both := [name for name in labels if name in names and not arrow.is_vector(schema.field(name).type)]:
        raise DataError(f"Column {both[0]!r} is the label, and is in features too. Leave it out of features.")

    instants = {name: time_zone for name in names if getattr(schema.field(name).type, "tz", None)}
    preprocessed: list[Input] = []
    if needs.preprocess is not None:
        raw = groups.pop(is_raw.index(True))
        preprocessed = [_preprocessed(schema, raw, needs.preprocess)]
        inputs = {key: given for key, given in inputs.items() if key not in (None, RAW)}
        names = [name for group in groups for name in group]
        if not inputs:
            _require_no_encoding(options)

    # Under a name, a column alone is a tensor as it is, and a list of columns is an encoded matrix.
    is_tensor = [
        key is not None and [given] == group for (key, given), group in zip(inputs.items(), groups, strict=True)
    ]
    encoded = [name for group, as_it_is in zip(groups, is_tensor, strict=True) if not as_it_is for name in group]
    _require_encoded(options, inputs, encoded)
    coded = _categorical(schema, names, encoded, options)
    if needs.ids and needs.ids.is_pair:
        features = _pair(schema, names, options, needs.ids, time_zone)
    else:
        features = _features(schema, encoded, coded, options, time_zone, needs)
    is_prepared = not encoded or (len(encoded) == 1 and isinstance(features[encoded[0]], VectorColumn))
    if needs.takes_named_tensors and is_prepared:  # A flag for null would change the width that the module takes.
        features = {name: replace(vector, may_be_null=False) for name, vector in features.items()}  # type: ignore[call-arg]
    if needs.takes_named_tensors and (is_prepared or needs.normalizes_itself) and checks.is_auto(options.normalize):
        options = replace(options, normalize="none")  # The user's module gets the user's own arrays unchanged.
    normalizer = normalizer_for("normalize", options.normalize)
    if not encoded and normalizer.name != "none":
        raise ValueError("normalize does not apply to named tensors. Name a list of columns to have them encoded.")
    if isinstance(normalizer, AutoNormalizer) and not needs.has_intercept:
        normalizer = replace(normalizer, centre=False)  # Centring would add an intercept in all but name.
    if isinstance(normalizer, AutoNormalizer):
        features = {name: feature.with_outliers(_outliers(needs)) for name, feature in features.items()}
    features |= _monotone(features, needs.monotone or {}, normalizer)
    encoder = Encoder(
        inputs=preprocessed
        + [
            Input(
                features=[
                    _named(schema, name, key, name in coded, needs, time_zone) if as_it_is else features[name]
                    for name in group
                ],
                normalizer=normalizer,
                keeps_codes=needs.ids is not None and not needs.takes_named_tensors,
                leaves_out_row_ids=options.features is None,
            )
            for key, group, as_it_is in zip(inputs, groups, is_tensor, strict=True)
        ],
        labels=plan_heads(schema, heads, options, needs),
        input_names=None if None in inputs or not inputs else [RAW] * len(preprocessed) + list(map(str, inputs)),
        label_names=None if None in heads or not heads else list(map(str, heads)),
        weight_column=options.sample_weight,
        layouts=layouts_of(schema, [*names, *labels]) if inputs else None,
        instants=instants,
        struct_fields=struct_fields,
    )
    return _sharing_ids(encoder, schema, needs.shared_ids) if needs.shared_ids else encoder


def _sharing_ids(encoder: Encoder, schema: pa.Schema, groups: Sequence[Sequence[str]]) -> Encoder:
    """Each input of a group gets the same indices, as long as they all see the same counts of ids."""
    firsts = {name: part.features[0] for name, part in encoder.network_inputs.items() if part.kind == "tensor"}
    ids = {name: column for name, column in firsts.items() if isinstance(column, IdColumn)}
    for group in groups:
        for name in (name for name in group if name not in ids):
            raise ValueError(
                f"shared_ids names {name!r}, but the inputs of ids are {checks.listing(list(ids)) or 'none'}. Name one "
                "column alone under that input's name in features, and put a column of numbers in categorical."
            )
        types = [schema.field(ids[name].column).type for name in group]
        types = [kind.value_type if arrow.is_list(kind) else kind for kind in types]
        sorts = ["text" if is_text(kind) else "whole" if pa.types.is_integer(kind) else kind for kind in types]
        if len({(sort, ids[name].collation) for sort, name in zip(sorts, group, strict=True)}) > 1:
            raise DataError(
                f"The inputs {checks.listing(group)} share their ids, but hold {' and '.join(map(str, types))}. Cast "
                "them to one type and collation."
            )
    return replace(encoder, shared_ids=[[ids[name].column for name in group] for group in groups])


def _of_events(schema: pa.Schema, options: ColumnOptions, needs: Needs, time_zone: str) -> Encoder:
    """The first column named is the user, who is no feature. The second is the item, and the others describe it."""
    no_heads(schema, options)
    for name in (name for name in ("query", "exposure", "class_weight") if getattr(options, name) is not None):
        raise ValueError(f"{name} is not for a HistoryRecommender. Leave it out.")
    given = options.features
    if given is None or isinstance(given, Mapping) or len(names := column_names("features", given)) < 2:
        raise ValueError("A HistoryRecommender needs features=[user, item], and then any columns that describe items.")
    require_columns(schema.names, names, "The feature column")
    user, item, descriptions = names[0], names[1], paths.leaves(schema, names[2:])
    head = Events(query=user, collation=collation_of(schema.field(user)))
    if options.order is not None:
        checks.instance("order", options.order, str, "the name of a column")
        require_columns(schema.names, [options.order], "The order column")
        head = replace(head, order=options.order, is_dated=is_time(schema.field(options.order).type))
        head.require_order(schema.field(options.order).type)
    if options.sample_weight is not None:
        require_weights(schema, options.sample_weight)
    assert needs.ids is not None
    items = _pair(schema, [user, item], replace(options, hash_features=None), needs.ids, time_zone)[item]
    coded = _categorical(schema, [user, item, *descriptions], descriptions, options)
    others = _features(schema, descriptions, coded, options, time_zone, needs._replace(ids=None))
    features = [items, *(others[name].with_outliers(_outliers(needs)) for name in descriptions)]
    return Encoder(
        inputs=[Input(features=features, normalizer=normalizer_for("normalize", options.normalize), keeps_codes=True)],
        labels=[head],
        weight_column=options.sample_weight,
        layouts=layouts_of(schema, descriptions),
        struct_fields=[field.name for field in map(schema.field, descriptions) if paths.parent_of(field) is not None],
    )


def _require_no_encoding(options: ColumnOptions) -> None:
    normalizes = not (checks.is_auto(options.normalize) or options.normalize == "none")
    for name in ["normalize"] * normalizes + [
        option for option in ("categorical", "hash_features") if getattr(options, option)
    ]:
        raise ValueError(f"{name} does not apply with preprocess, which gets the raw columns. Do that in the function.")


def _preprocessed(schema: pa.Schema, names: list[str], function: Preprocess) -> Preprocessed:
    features = [RawColumn.for_type(name, schema.field(name).type) for name in names]
    return Preprocessed(
        features=features, normalizer=NoNormalizer(), augments=augments(function), unpads=True, function=function
    )


def _require_encoded(options: ColumnOptions, inputs: Mapping[str | None, Names], encoded: list[str]) -> None:
    tensors = {given: key for key, given in inputs.items() if isinstance(given, str) and given not in encoded}
    for option in ("categorical", "hash_features"):
        given = getattr(options, option)
        for name in [given] if isinstance(given, str) else given if isinstance(given, Iterable) else []:
            if name in tensors and option == "hash_features":
                raise ValueError(
                    f"{option} names {name!r}, but a column alone under an input's name reaches the module as it is. "
                    f"Put it in a list to have it encoded: features={{{tensors[name]!r}: [{name!r}]}}."
                )
            if name in inputs and name not in (*encoded, *tensors):
                columns = column_names("features", inputs[name])
                raise ValueError(
                    f"{option} takes columns, but {name!r} is the name of an input. Name its columns in both: "
                    f"features={{{name!r}: {columns}}}, {option}={columns}."
                )


def _outliers(needs: Needs) -> Outliers:
    """The user's module may have a fixed width, which a flag would change, and may be a linear regression."""
    is_users = needs.takes_named_tensors
    extrapolates = needs.extrapolates or (is_users and "regression" in by_name(needs.task).values())
    return Outliers(sets_flags=not is_users, is_linear=needs.is_linear, extrapolates=extrapolates)


def _monotone(features: Mapping[str, Column], directions: Mapping[str, int], scaling: Normalizer) -> dict[str, Column]:
    require_columns(list(features), directions, "The monotone column", "the features")
    found: dict[str, Column] = {}
    for name in (name for name in directions if directions[name]):
        if not (isinstance(column := features[name], NumberColumn) and column.is_scalar):
            raise DataError(
                f"monotone names {name!r}, which is read as a {column.kind} column, but only single numbers have a "
                "direction. Convert it to numbers in the order that you mean, and keep it out of categorical."
            )
        if not isinstance(scaling, FeaturewiseNormalizer):
            raise ValueError(
                f"monotone needs each number scaled on its own, which normalize={scaling.name!r} does not promise. "
                "Leave normalize out."
            )
        found[name] = column.monotone(directions[name])
    return found


def _categorical(schema: pa.Schema, names: list[str], encoded: list[str], options: ColumnOptions) -> list[str]:
    """pandas' own categories count only in a matrix. As a named tensor, such numbers stay as they are."""
    given = [] if options.categorical is None else column_names("categorical", options.categorical, may_be_empty=True)
    given = paths.leaves(schema, given)
    require_columns(list(dict.fromkeys(names)), given, "The categorical column", "the features")
    fields = map(schema.field, encoded)
    return given + [
        field.name for field in fields if field.metadata == arrow.WAS_CATEGORICAL and not is_text(field.type)
    ]


def _features(
    schema: pa.Schema, names: list[str], categorical: list[str], options: ColumnOptions, time_zone: str, needs: Needs
) -> dict[str, Column]:
    types, is_keyed = {name: schema.field(name).type for name in names}, needs.is_keyed
    uncoded = {name: kind for name, kind in types.items() if name not in categorical}
    hashed = _buckets(options.hash_features, uncoded, MAX_KEYS - 1 if is_keyed else MAX_HASH_BUCKETS)
    require_columns(list(types), hashed, "The hash_features column", "the features")
    if twice := [name for name in categorical if name in hashed]:
        raise ValueError(f"Column {twice[0]!r} is in both categorical and hash_features. Keep it in one of them.")
    ids = None if needs.takes_named_tensors else needs.ids  # A module's matrix has flags, and its ids have names.
    facts = ids, is_keyed, 0.0 if needs.takes_named_tensors else needs.token_weight  # A module's width is fixed.
    return {
        name: column_for(_choice(schema, name, time_zone, name in categorical, hashed.get(name), *facts))
        for name in names
    }


def _choice(schema: pa.Schema, name: str, *facts: Any, **more: Any) -> Choice:
    return Choice(name, schema.field(name).type, *facts, **more)._replace(collation=collation_of(schema.field(name)))


def _pair(
    schema: pa.Schema, names: list[str], options: ColumnOptions, needs: IdNeeds, time_zone: str
) -> dict[str, Column]:
    if len(names) != 2:
        raise DataError(
            f"MatrixFactorization takes a column of users and one of items, but the features are "
            f"{checks.listing(names)}. Pass features=[user, item]. A network for tables takes other columns too."
        )
    if options.hash_features:
        raise ValueError("MatrixFactorization takes ids as they are. Leave hash_features out.")
    for name in names:
        if pa.types.is_nested(kind := schema.field(name).type) or pa.types.is_null(kind):
            raise DataError(f"Column {name!r} is {kind}, but a user or an item is a single id. Explode or cast it.")
    return {name: column_for(_choice(schema, name, time_zone, True, ids=needs)) for name in names}


def _named(schema: pa.Schema, name: str, key: str, is_coded: bool, needs: Needs, time_zone: str) -> Column:
    ids = IdColumn.chosen(_choice(schema, name, time_zone, is_coded, ids=needs.ids))
    return tensor_column(schema, name, key) if ids is None else replace(ids, is_tensor=True)


def _buckets(option: HashFeatures, types: Mapping[str, pa.DataType], most: int) -> dict[str, int]:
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
        option = dict.fromkeys(column_names("hash_features", option, may_be_empty=True), DEFAULT_HASH_BUCKETS)
    try:
        name = "The buckets in hash_features"
        return {column: checks.whole_number(name, buckets, least=2, most=most) for column, buckets in option.items()}
    except ValueError as error:
        is_large = any(isinstance(buckets, Integral) and most < int(buckets) < MAX_KEYS for buckets in option.values())
        raise ValueError(f"{error} {USE_A_SERVER}" if is_large else str(error)) from None
