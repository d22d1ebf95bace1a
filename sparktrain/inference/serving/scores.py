"""From a network's outputs to predictions and probabilities, as arrays or as symbols."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sparktrain.data.compact import Array, take
from sparktrain.data.encoding.labels import ClassLabels, Labels, Targets, TensorLabels, best_class
from sparktrain.data.encoding.multi_label import MultiLabels
from sparktrain.models.losses import over_thresholds, probabilities, sigmoid


def probability(labels: Labels, outputs: Array) -> Array:
    return sigmoid(outputs.astype(np.float64)) if isinstance(labels, MultiLabels) else probabilities(outputs)


def prediction(
    labels: Labels, outputs: Array, thresholds: Sequence[float] | None, exposures: Array, classes: np.ndarray | None
) -> Array:
    """``classes`` are the label's, in the form that the caller wants."""
    if isinstance(labels, ClassLabels):
        assert classes is not None
        return take(classes, best_class(outputs if thresholds is None else over_thresholds(outputs, thresholds)))
    if isinstance(labels, Targets):
        values = labels.predictions(outputs, exposures)
        return values[:, 0] if labels.is_scalar and not labels.objective.quantiles else values
    if isinstance(labels, MultiLabels):
        return (outputs > 0).astype(np.int64)
    if not isinstance(labels, TensorLabels):
        return outputs[:, 0].astype(np.float64)
    if not labels.tensor.is_ragged:
        outputs = outputs.reshape(-1, *labels.tensor.shape, np.prod(outputs.shape[1:]) // labels.tensor.width)
    elif outputs.ndim == labels.tensor.depth + 1:
        outputs = outputs[..., None]
    return outputs[..., 0].astype(np.float64) if labels.task == "regression" else best_class(outputs)
