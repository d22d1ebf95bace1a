"""Losses over a network's raw outputs, which have the shape (rows, outputs)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sparktrain.data.encoding.objectives import Objective
from sparktrain.kernels import layers as kernels

# Takes outputs and labels. Returns each row's loss, and that loss's derivatives by the row's outputs.
Loss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
# A lower log-probability gives derivatives whose products are denormal floats, which many CPUs handle very slowly.
_LEAST_EXPONENT = -30


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def log_softmax(outputs: np.ndarray) -> np.ndarray:
    shifted = outputs - outputs.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def margins(outputs: np.ndarray) -> np.ndarray:
    """One column for each class. A single output is the second class's log-odds."""
    outputs = outputs.astype(np.float64)
    return np.hstack([-outputs, outputs]) if outputs.shape[1] == 1 else outputs


def probabilities(outputs: np.ndarray) -> np.ndarray:
    return sigmoid(margins(outputs)) if outputs.shape[1] == 1 else np.exp(log_softmax(margins(outputs)))


def over_thresholds(outputs: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """As in MLlib, the class with the largest probability over its threshold wins."""
    return probabilities(outputs) / np.maximum(thresholds, 1e-300)


def logits_of(shares: np.ndarray) -> np.ndarray:
    """The outputs whose ``probabilities`` are those shares."""
    logs = np.log(np.maximum(shares, 1e-9))
    return logs[1:] - logs[0] if len(logs) == 2 else logs - logs.mean()


def cross_entropy(outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels that are a matrix of 0 and 1 give each output its own, and the loss is the sum of theirs."""
    if outputs.shape[1] == 1 or labels.ndim == 2:
        signs = _signs(outputs, labels)
        margin = signs * outputs
        # np.logaddexp is not vectorized, and takes ten times as long.
        small = np.exp(np.maximum(-np.abs(margin), _LEAST_EXPONENT))
        losses = np.log1p(small) - np.minimum(margin, 0)
        return losses[:, 0] if losses.shape[1] == 1 else losses.sum(axis=1), signs * np.expm1(-losses)
    shifted, own, chosen = (
        np.empty_like(outputs),
        np.empty(len(outputs), outputs.dtype),
        (np.arange(len(labels)), labels),
    )
    if not (labels.dtype.kind == "i" and kernels.subtract_largest(outputs, labels.astype(np.int64), shifted, own)):
        own = np.subtract(outputs, outputs.max(axis=1, keepdims=True), out=shifted)[chosen]
    derivatives = np.exp(np.maximum(shifted, _LEAST_EXPONENT, out=shifted), out=shifted)
    totals = derivatives @ np.ones(outputs.shape[1], outputs.dtype)  # sum is slow along short rows.
    derivatives /= totals[:, None]
    derivatives[chosen] -= 1
    return np.log(totals) - own, derivatives


def smoothing_derivatives(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """What ``cross_entropy``'s derivatives gain for each share of the label that is spread over all classes."""
    classes = 2 if labels.ndim == 2 else max(outputs.shape[1], 2)
    return _signs(outputs, labels) / 2 + (1 / 2 - 1 / classes)


def hinge(outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With more than two classes, the sum of each class's hinge loss against the rest."""
    signs = _signs(outputs, labels)
    shortfall = np.maximum(1 - signs * outputs, 0)
    return shortfall.sum(axis=1), -signs * (shortfall > 0)


def squared_error(outputs: np.ndarray, labels: np.ndarray, *, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the targets. The derivatives are for the normalized targets; the loss is in their own ``units``."""
    errors = outputs - labels.reshape(outputs.shape)
    return np.square(errors * units).mean(axis=1), errors * (2 / outputs.shape[1])


def of_objective(objective: Objective, units: np.ndarray) -> Loss:
    if power := objective.variance_power:
        return partial(deviance, unit=float(units[0]), power=power)
    if objective.quantiles:
        return partial(pinball, unit=float(units[0]), levels=np.array(objective.quantiles))
    if objective.loss == "huber":
        return partial(
            huber, units=units, deltas=np.ones(len(units)) if objective.delta is None else objective.delta / units
        )
    return partial(absolute_error if objective.loss == "absolute" else squared_error, units=units)


def absolute_error(outputs: np.ndarray, labels: np.ndarray, *, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    errors = outputs - labels.reshape(outputs.shape)
    return np.abs(errors * units).mean(axis=1), np.sign(errors) / outputs.shape[1]


def huber(
    outputs: np.ndarray, labels: np.ndarray, *, units: np.ndarray, deltas: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Half the squared error up to ``deltas``, which are in normalized units, and a line beyond."""
    errors = outputs - labels.reshape(outputs.shape)
    slopes = np.clip(errors, -deltas, deltas).astype(outputs.dtype)
    return (slopes * (errors - slopes / 2) * units**2).mean(axis=1), slopes / outputs.shape[1]


def pinball(
    outputs: np.ndarray, labels: np.ndarray, *, unit: float, levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The loss is that of the sorted outputs, which are what is predicted. Each output learns its own level."""
    targets, ordered = labels.reshape(-1, 1), np.sort(outputs)
    losses = (((ordered > targets) - levels) * (ordered - targets)).mean(axis=1) * unit
    return losses, (((outputs > targets) - levels) / len(levels)).astype(outputs.dtype)


def deviance(outputs: np.ndarray, labels: np.ndarray, *, unit: float, power: float) -> tuple[np.ndarray, np.ndarray]:
    """Tweedie's, of which Poisson's has the power 1 and gamma's 2. The mean is ``exp(output)`` times any exposure."""
    labels = labels.reshape(len(outputs), -1).astype(np.float64)
    y, logs = labels[:, 0], outputs[:, 0] + np.log(labels[:, 1:]).sum(axis=1)
    logs = np.clip(logs, _LEAST_EXPONENT, -_LEAST_EXPONENT + np.log(np.maximum(y, 1)))
    rising, falling = np.exp((2 - power) * logs), y * np.exp((1 - power) * logs)
    if power == 1:
        half = y * (np.log(np.where(y > 0, y, 1)) - logs - 1) + rising
    elif power == 2:
        half = logs - np.log(y) + falling - 1
    else:
        half = y ** (2 - power) / ((1 - power) * (2 - power)) - falling / (1 - power) + rising / (2 - power)
    return 2 * half * unit ** (2 - power), (2 * (rising - falling)[:, None]).astype(outputs.dtype)


def _signs(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """1 where an output stands for the row's own class, and -1 elsewhere."""
    if labels.ndim == 2:
        return labels.astype(outputs.dtype) * 2 - 1
    classes = np.arange(outputs.shape[1]) if outputs.shape[1] > 1 else 1
    return (labels[:, None] == classes).astype(outputs.dtype) * 2 - 1
