"""Training on from a fitted model, whose columns, encoding and weights are kept."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain.api.fitted_model import FittedModel
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.planning import check_class_weight
from sparktrain.data.encoding.schema import ColumnOptions, require_like_training
from sparktrain.data.limits import MAX_WIDTH, USE_A_SERVER
from sparktrain.errors import DataError
from sparktrain.optim.base import Optimizer
from sparktrain.optim.rprop import Rprop
from sparktrain.serialization import deserialize, serialize
from sparktrain.training.schedule import Plan
from sparktrain.training.state import State

logger = logging.getLogger("sparktrain")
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
        return [serialize(option, {}, strict=False)]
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
    """The workers' optimizer goes on too, if it is of the same kind. The outer one starts anew.

    Its state holds decayed sums. Under other decay factors they are scaled, so that they stand for the same means.
    """
    kept, steps = replace(fitted.state, outer_state=None), fitted.state.updater_steps
    earlier = _same_kind(fitted.config.get("optimizer"), plan.optimizer)
    if earlier is None or not plan.average_optimizer_state or not steps:
        if kept.updater_state is not None:
            logger.info("The optimizer cannot take up the fitted model's state, and starts anew.")
        return fitted.dense_state.for_scoring()
    if kept.updater_state is None:
        return kept
    scales = np.divide(plan.optimizer.total_weights(steps), earlier.total_weights(steps), dtype=np.float32)
    return replace(kept, updater_state=kept.updater_state * scales[:, None])


def _same_kind(described: Any, now: Optimizer) -> Optimizer | None:
    """The earlier optimizer without its rate, if its state is of use to this one. The user's own has no description."""
    if not isinstance(described, dict) or not isinstance(serialize(now, {}, strict=False), dict):
        return None
    if isinstance(now, Rprop):  # Its state holds the step sizes, which another rate is meant to replace.
        return now if (described["type"], described["learning_rate"]) == ("Rprop", now.learning_rate) else None
    if described["type"].replace("AdamW", "Adam") != type(now).__name__.replace("AdamW", "Adam"):
        return None
    earlier = deserialize({**described, "learning_rate": 0.0}, {})
    return earlier if earlier.slots == now.slots else None


def steps_taken(fitted: FittedModel) -> int:
    return max(fitted.state.updater_steps, sum(each["steps"] for each in fitted.rounds))
