"""What a model's calibration and a classifier's threshold are chosen from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real

import numpy as np
import pyarrow as pa

from sparktrain import checks
from sparktrain.data import arrow
from sparktrain.data.heads.losses.classification import log_softmax, sigmoid
from sparktrain.errors import DataError
from sparktrain.inference.calibration import Calibration
from sparktrain.inference.predictor import Predictor, Task
from sparktrain.inference.sample import Sample
from sparktrain.metrics.ranking import ScoreHistogram
from sparktrain.models.signature import Signature

Merit = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
MERITS: dict[str, Merit] = {
    "f1": lambda tp, fp, fn, tn: 2 * tp / (2 * tp + fp + fn),
    "accuracy": lambda tp, fp, fn, tn: tp + tn,
    "balanced_accuracy": lambda tp, fp, fn, tn: tp / (tp + fn) + tn / (tn + fp),
}
_MOST_VALUES = 2**21  # Of the outputs, labels and weights that reach the driver.
_SURE = 600.0  # A log-odds whose odds a float64 still holds.


def sample_outputs(predictor: Predictor, batches: Iterable[pa.RecordBatch], task: Task) -> Sample:
    def scored() -> Iterator[pa.RecordBatch]:
        for block in predictor.blocks(batches):
            outputs = predictor.network(task.gpu).score(predictor.encoder.encode(block, for_training=False))[0]
            labels = predictor.encoder.labels[0].encode(block.labels[0])
            weights = np.ones(len(block)) if block.weights is None else block.weights
            yield pa.record_batch([*map(arrow.to_lists, (outputs, labels)), weights], ["outputs", "labels", "weights"])

    size = max(_MOST_VALUES // (Signature.of(predictor.encoder).outputs + 3), 2000)
    return Sample.of(scored(), size, task.random("calibrate"))


def calibration_of(sample: Sample) -> Calibration:
    outputs, labels, weights = map(arrow.from_lists, sample.rows.columns)
    _require_two_classes(len(np.unique(labels[weights > 0])) > 1)
    return Calibration.fitted(outputs.astype(np.float64), labels, weights)


def moved_thresholds(thresholds: Sequence[float], before: Calibration | None, now: Calibration) -> list[float]:
    """Those that decide under one calibration as the given ones did under another.

    The class whose logit is furthest above its threshold's logarithm wins, so those logarithms are calibrated too.
    """

    def shifts(calibration: Calibration) -> np.ndarray:  # A lone output is the second class's log-odds.
        return np.pad(calibration.shifts, (len(thresholds) - len(calibration.shifts), 0))

    logs = np.log(np.maximum(thresholds, 1e-300))
    logs = logs if before is None else (logs - shifts(before)) / before.scale
    return np.exp(log_softmax(now.scale * logs + shifts(now))).tolist()


def given_thresholds(threshold: object, classes: Sequence[object]) -> list[float]:
    if isinstance(threshold, Real) and len(classes) == 2:
        share = checks.number("threshold", threshold, "(0, 1)")
        return [1 - share, share]
    if not isinstance(threshold, Sequence | np.ndarray) or len(threshold) != len(classes):
        one = "a probability, a metric's name, or " if len(classes) == 2 else ""
        raise ValueError(
            f"threshold must be {one}a list with a number for each of {checks.listing(classes)}, "
            f"but it is {threshold!r:.80}."
        )
    return [checks.number("Each threshold", value, "(0, inf)") for value in threshold]


def best_thresholds(histogram: ScoreHistogram, merit: Merit) -> list[float]:
    """The cut lies halfway between the log-odds of the rows on its two sides."""
    _require_two_classes(histogram.has_both_classes)
    missed, spared = (np.r_[0, np.cumsum(side)] for side in (histogram.positive, histogram.negative))
    with np.errstate(divide="ignore", invalid="ignore"):
        merits = np.asarray(merit(missed[-1] - missed, spared[-1] - spared, missed, spared), np.float64)
    if merits.shape != missed.shape or np.isnan(merits).all():
        raise ValueError(
            "The function takes arrays of tp, fp, fn and tn, and must give a number for each of their cuts."
        )
    scores = np.clip(np.nan_to_num(histogram.scores), -_SURE, _SURE)
    cuts = np.r_[scores[0] - 1, (scores[1:] + scores[:-1]) / 2, scores[-1] + 1]
    return sigmoid(cuts[np.nanargmax(merits)] * np.array([-1, 1])).tolist()


def _require_two_classes(has_two: bool) -> None:
    if not has_two:
        raise DataError("The data has rows of only one class, so nothing can be chosen from it. Give it both kinds.")
