"""The arguments that name columns, and checks of a table's schema against them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain import checks
from sparktrain.data import arrow
from sparktrain.data.columns.base import Column, IdNeeds
from sparktrain.data.encoding.encoder import ClassWeight, Encoder
from sparktrain.data.encoding.inputs import InputKind
from sparktrain.data.encoding.layouts import require_same_layouts
from sparktrain.data.encoding.preprocessing import Preprocess
from sparktrain.data.heads.losses.base import Objective
from sparktrain.data.heads.losses.distances import SQUARED
from sparktrain.data.normalize import Normalizer
from sparktrain.data.sql_types.collations import CHAR_WIDTH
from sparktrain.errors import DataError

Names = str | Sequence[str]
NamedColumns = Mapping[str, Names]
HashFeatures = bool | int | Names | Mapping[str, int] | None


@dataclass(frozen=True, kw_only=True)
class ColumnOptions:
    """The arguments of ``fit`` that say how to read the table."""

    features: Names | NamedColumns | None = None
    label: Names | NamedColumns | None = "label"
    sample_weight: str | None = None
    class_weight: ClassWeight = None
    normalize: str | Normalizer = "auto"
    normalize_target: str | Normalizer = "auto"
    categorical: Names | None = None
    hash_features: HashFeatures = None
    exposure: str | None = None
    query: str | None = None
    order: str | None = None

    def named_columns(self) -> list[str] | None:
        """The columns that the fit will read; ``None`` if that is all of them."""
        features, labels = (list(by_name(option).values()) for option in (self.features, self.label))
        if any(given is None for given in features):
            return None
        names = [name for given in features for name in column_names("features", given)]
        names += [name for given in labels if given is not None for name in column_names("label", given)]
        return [
            *names,
            *(name for name in (self.sample_weight, self.exposure, self.query, self.order) if name is not None),
        ]


def by_name(option: object) -> Mapping[Any, Any]:
    """``features`` or ``label`` as a dict, in which an input or output without a name is under ``None``."""
    return option if isinstance(option, Mapping) else {None: option}


class Needs(NamedTuple):
    """What the model asks of the encoding."""

    task: str | Mapping[str, str]
    has_intercept: bool = True
    kinds: Sequence[InputKind] = ("numbers", "sparse")  # Of the fields that it takes.
    is_task_a_guess: bool = False
    may_scale_targets: bool = True
    is_linear: bool = False
    extrapolates: bool = False  # Values beyond the training range must reach it unchanged.
    is_keyed: bool = False  # Its weights are on a parameter server, and so may be very many.
    objective: Objective = SQUARED  # Of a regression.
    ids: IdNeeds | None = None  # Without them, it takes no ids.
    token_weight: float = 1.0  # Of a word of free text, beside a category's 1.
    preprocess: Preprocess | None = None
    normalizes_itself: bool = False
    may_have_own_loss: bool = False  # It then needs no label.
    shared_ids: Sequence[Sequence[str]] = ()  # Groups of its named inputs that index one table.
    monotone: Mapping[str, int] | None = None  # The direction in which its outputs must follow those columns.

    @property
    def takes_named_tensors(self) -> bool:
        return "tensor" in self.kinds


def require_columns(present: Sequence[str], wanted: Iterable[str], role: str, frame: str = "the frame") -> None:
    counts = Counter(present)
    for name in wanted:
        if name not in counts:
            raise DataError(
                f"{role} {name!r} is not in {frame}.{checks.closest(name, present)} "
                f"Its columns are {checks.listing(present)}."
            )
        if counts[name] > 1:
            raise DataError(f"{role} {name!r} is in {frame} {counts[name]} times. Rename or drop the others.")


def require_like_training(encoder: Encoder, schema: pa.Schema, frame: str, *, labelled: bool) -> None:
    """Check a frame for scoring by its schema: it has the encoder's columns, with types that they can be read from."""
    require_columns(schema.names, encoder.feature_columns, "The feature column", frame)
    for feature in encoder.features:
        feature.require_type(schema.field(feature.column).type)
        _require_no_padding(feature, schema.field(feature.column), frame)
    require_columns(schema.names, encoder.input_columns, "The exposure column", frame)
    used = encoder.columns if labelled else encoder.feature_columns
    require_same_layouts(
        {name: layout for name, layout in (encoder.layouts or {}).items() if name in used}, schema, frame
    )
    if labelled:
        require_columns(schema.names, encoder.label_columns, "The label column", frame)
        require_columns(schema.names, filter(None, (encoder.query, encoder.order)), "The model's column", frame)
        if encoder.weight_column is not None:
            require_weights(schema, encoder.weight_column)


def _require_no_padding(feature: Column, field: pa.Field, frame: str) -> None:
    """Refuse a ``CHAR`` column whose padding would hide values that the model knows."""
    width = int((field.metadata or {}).get(CHAR_WIDTH.encode(), 0))
    known = getattr(getattr(feature, "vocabulary", None), "ids", getattr(feature, "categories", None))
    if width and known is not None and "RTRIM" not in (getattr(feature, "collation", None) or ""):
        shortest = pc.min(pc.utf8_length(known.cast(pa.large_string()))).as_py()
        if shortest is not None and shortest < width:
            raise DataError(
                f"Column {field.name!r} is CHAR({width}) in {frame}, and so is padded with spaces, which the training "
                f"rows' values were not. Replace it with F.rtrim({field.name!r})."
            )


def require_weights(schema: pa.Schema, name: str) -> None:
    checks.instance("sample_weight", name, str, "the name of a column")
    require_columns(schema.names, [name], "The sample_weight column")
    if not arrow.is_number(kind := schema.field(name).type):
        raise DataError(f"The sample_weight column {name!r} is {kind}, but weights must be numbers. Cast it.")


def column_names(option: str, value: Names, *, may_be_empty: bool = False) -> list[str]:
    is_listed = isinstance(value, Iterable) and not isinstance(value, str | Mapping) and hasattr(type(value), "__len__")
    names: list[object] = list(value) if is_listed else [value]
    if not all(isinstance(name, str) for name in names) or not (names or may_be_empty):
        raise TypeError(f"{option} must be a column's name or a list of names, but it is {value!r:.80}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{option} names {repeated[0]!r} more than once. Name each column once.")
    return list(map(str, names))
