"""Training on from a fitted model, whose columns, encoding and weights are kept."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pyarrow as pa

from sparktrain.data.choices import check_class_weight
from sparktrain.data.encoder import Encoder
from sparktrain.data.limits import MAX_WIDTH, USE_A_SERVER
from sparktrain.data.schema import ColumnOptions, require_like_training
from sparktrain.errors import DataError
from sparktrain.plain import to_plain
from sparktrain.training.fitted import FittedModel
from sparktrain.training.plan import Plan
from sparktrain.training.state import State

_DEFAULTS = ColumnOptions(features=None, label="label")
_FIXED = ("features", "label", "normalize", "normalize_target", "categorical", "hash_features")


def columns(fitted: FittedModel, given: ColumnOptions) -> ColumnOptions:
    """The fitted model's columns. An option that fixes the encoding may be repeated, but not changed."""
    if getattr(fitted.model, "has_lost_its_loss", False):
        raise ValueError("The model was loaded without its loss. Load it with module=TorchModel(module, loss=...).")
    encoder = fitted.encoder
    earlier = {**fitted.config, "features": encoder.feature_columns, "label": encoder.label_columns}
    for name in _FIXED:
        if (value := getattr(given, name)) is getattr(_DEFAULTS, name) or _names(value) == [getattr(_DEFAULTS, name)]:
            continue
        if _names(getattr(value, "name", value) if name.startswith("normalize") else value) != _names(
            earlier.get(name)
        ):
            raise ValueError(
                f"A warm start keeps the fitted model's encoding, whose {name} is {earlier.get(name)!r:.200} and not "
                f"{value!r:.200}. Leave {name} out, and give the new data the earlier column names."
            )
    return replace(given, features=encoder.feature_columns, label=encoder.label_columns)


def _names(option: Any) -> list[Any]:
    """The option's values in order, however they are grouped."""
    if isinstance(option, dict):
        return [name for each in option.values() for name in _names(each)]
    if isinstance(option, str) or not hasattr(option, "__len__"):
        return [to_plain(option, {}, strict=False)]
    return list(option)


def encoder(fitted: FittedModel, schema: pa.Schema, given: ColumnOptions) -> Encoder:
    """Weights belong to the data, so they are those of this fit."""
    kept = replace(fitted.encoder, weight_column=given.sample_weight)
    require_like_training(kept, schema, "the training data", labelled=True)
    if given.class_weight is not None:
        check_class_weight(given.class_weight, list(kept.labels))
    return kept


def require_narrow(fitted: FittedModel) -> None:
    """A parameter server's model may be too wide to be averaged."""
    if (width := sum(each.width for each in fitted.encoder.inputs)) > MAX_WIDTH:
        raise DataError(f"The fitted model has {width:,} features, above the limit of {MAX_WIDTH:,}. {USE_A_SERVER}")


def state(fitted: FittedModel, plan: Plan) -> State:
    """The workers' optimizer goes on too, if it is of the same kind. The outer one starts anew."""
    earlier, now = fitted.config.get("optimizer"), to_plain(plan.optimizer, {}, strict=False)
    is_same = isinstance(earlier, dict) and isinstance(now, dict) and _rule(earlier) == _rule(now)
    goes_on = is_same and plan.average_optimizer_state and fitted.state.updater_steps > 0
    return replace(fitted.state, outer_state=None) if goes_on else fitted.dense_state.for_scoring()


def _rule(optimizer: dict[str, Any]) -> dict[str, Any]:
    """What gives an optimizer's state its meaning."""
    ignored = ("clip_norm", "weight_decay") + (() if optimizer["type"] == "Rprop" else ("learning_rate",))
    return {name: value for name, value in optimizer.items() if name not in ignored}


def steps_taken(fitted: FittedModel) -> int:
    return max(fitted.state.updater_steps, sum(each["steps"] for each in fitted.rounds))
