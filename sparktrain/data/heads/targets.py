"""Labels that are one or several real values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.data.columns.outliers import apart_from_bulk
from sparktrain.data.heads.base import Head, Scored, Thresholds, require_labels
from sparktrain.data.heads.losses import classification
from sparktrain.data.heads.losses.base import Loss, Objective
from sparktrain.data.heads.losses.distances import SQUARED
from sparktrain.data.heads.robust import RobustNormalizer
from sparktrain.data.histograms import Histogram, merged, moments_of, summary_of, typical_values
from sparktrain.data.normalize import FeaturewiseNormalizer, NoNormalizer
from sparktrain.data.statistics import Moments
from sparktrain.data.symbolic import Array
from sparktrain.errors import Advice, DataError, Message
from sparktrain.metrics.regression import RegressionTotals
from sparktrain.serialization import storable

_TRIED_TARGETS = 200


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Targets(Head):
    """Columns of numbers or vectors, side by side, normalized for training. Any exposure follows the one target."""

    columns: Sequence[str]
    normalizer: FeaturewiseNormalizer
    is_scalar: bool = True  # One column of numbers, whose predictions are numbers and not arrays.
    objective: Objective = SQUARED
    exposure: str | None = None
    is_non_negative: bool = False  # No training target was negative, and predictions are kept so.
    is_share: bool = False  # The same for targets above 1.

    task = "regression"

    @classmethod
    def unscaled(cls, targets: int = 1, objective: Objective = SQUARED) -> Targets:
        normalizer = NoNormalizer(state=Moments.of(np.zeros((1, targets))))
        return cls(columns=["label"], normalizer=normalizer, is_scalar=targets == 1, objective=objective)

    @property
    def has_log_link(self) -> bool:  # type: ignore[override]
        return self.objective.has_log_link

    @property
    def metric(self) -> str | None:
        return self.objective.metric

    @property
    def outputs(self) -> int:
        return 1 if self.has_log_link else len(self.objective.levels) or len(self.normalizer.units)

    @property
    def prediction_type(self) -> pa.DataType:
        return pa.float64() if self.is_scalar and not self.objective.levels else pa.list_(pa.float64())

    def read(self, table: pa.RecordBatch) -> np.ndarray:
        parts = []
        for name in self.columns:
            array = table.column(name)
            if arrow.is_vector(array.type):
                matrix = arrow.read_vectors(name, array, dtype=np.float64)
                parts.append(matrix if isinstance(matrix, np.ndarray) else matrix.toarray())
            elif arrow.is_number(array.type):
                require_labels(name, array)
                parts.append(arrow.to_float64(array)[:, None])
            else:
                raise not_numeric(name, array.type)
        self.objective.require_in_range(self.columns[0], parts[0])
        return np.hstack(parts if (exposures := self.exposures(table)) is None else [*parts, exposures])

    def exposures(self, table: pa.RecordBatch) -> np.ndarray | None:
        if self.exposure is None:
            return None
        array = table.column(self.exposure)
        values = arrow.to_float64(array) if arrow.is_number(array.type) else np.full(len(array), np.nan)
        for row in np.flatnonzero(~(np.isfinite(values) & (values > 0)))[:1]:
            raise DataError(
                f"The exposure column {self.exposure!r} has {array[row].as_py()!r:.80}. An exposure must be a finite "
                "number above 0: fix or filter those rows."
            )
        return values[:, None]

    def summarize(self, values: np.ndarray, weights: np.ndarray | None = None) -> Histogram | Moments:
        return summary_of(values)

    def merge(self, one: Histogram | Moments, other: Histogram | Moments) -> Histogram | Moments:
        if len(one) != len(other):
            raise arrow.unequal_widths(", ".join(self.columns), len(one), len(other))
        return merged(one, other)

    def fit(self, summary: Histogram | Moments) -> Targets:
        if isinstance(scale := self.normalizer, RobustNormalizer):
            return replace(self, normalizer=scale.fitted(summary), is_non_negative=not scale.is_linear).refit(summary)
        return replace(self, normalizer=replace(scale, state=moments_of(summary))).refit(summary)

    def refit(self, summary: Histogram | Moments) -> Targets:
        seen, units = moments_of(summary), self.normalizer.units
        centres = self.normalizer.denormalize(np.zeros((1, len(units))))[0]
        return replace(
            self,
            objective=self.objective.fitted(typical_values(summary, _TRIED_TARGETS), centres, units),
            is_non_negative=self.is_non_negative and bool(seen.low.min() >= 0),
            is_share=self.is_share and bool(seen.high.max() <= 1),
        )

    def in_natural_range(self, labels: np.ndarray) -> Targets:
        """A head that predicts nothing below 0, or beyond 0 and 1, if neither training nor those labels lie there."""
        assert self.normalizer.state is not None
        values = np.r_[self.restored(labels).ravel(), self.normalizer.state.low, self.normalizer.state.high]
        is_non_negative = bool(values.min() >= 0)
        return replace(self, is_non_negative=is_non_negative, is_share=is_non_negative and bool(values.max() <= 1))

    def reach(self, summary: Histogram | Moments) -> float:
        if not isinstance(summary, Histogram) or self.has_log_link:
            return 0.0
        return max(apart_from_bulk(summary, target)[0] for target in range(len(summary)))

    def encode(self, values: np.ndarray) -> np.ndarray:
        if values.shape[1] != len(self.normalizer.units):
            raise arrow.wrong_width(", ".join(self.columns), values.shape[1], len(self.normalizer.units))
        return self.normalizer.normalize(values)

    def restored(self, labels: np.ndarray) -> np.ndarray:
        """The inverse of ``encode``, to 13 digits, so that a zero or a whole number is exactly that again."""
        values, centre = map(self.normalizer.denormalize, (labels, np.zeros((1, labels.shape[1]))))
        sizes = np.maximum(np.abs(values), np.abs(centre)).clip(1e-9, 1e12)
        scales = 10.0 ** (12 - np.floor(np.log10(sizes)))
        return np.rint(values * scales) / scales

    def on_own_scale(self, outputs: np.ndarray) -> np.ndarray:
        """The outputs in the targets' units. Under a log link, the logarithm of the mean at an exposure of 1."""
        outputs, units = outputs.astype(np.float64), self.normalizer.units
        if self.has_log_link:
            return outputs + np.log(units[0] / units[1:].prod())
        if isinstance(self.normalizer, RobustNormalizer):
            outputs = self.normalizer.link(outputs)
        if self.objective.levels:  # Sorting them never adds to the loss.
            values = self.normalizer.denormalize(np.sort(outputs).reshape(-1, 1)).reshape(outputs.shape)
        else:
            values = self.normalizer.denormalize(outputs)
        values = np.minimum(values, 1.0) if self.is_share else values
        return np.maximum(values, 0.0) if self.is_non_negative else values

    @property
    def loss(self) -> Loss:
        if isinstance(self.normalizer, RobustNormalizer):
            return partial(self._linked_loss, self.normalizer)
        return partial(self.objective, units=self.normalizer.units)

    def _linked_loss(self, scale: RobustNormalizer, outputs: np.ndarray, labels: np.ndarray) -> Any:
        """The loss of the predictions, and its derivatives by those and not by the outputs.

        Leaving out the link's slope keeps each row's best prediction, and lets small targets count as much as large.
        """
        predictions = scale.link(outputs)
        losses, derivatives = self.objective(predictions, labels, scale.units)
        if self.is_non_negative:
            zero, highest = scale.normalize(
                np.repeat([[0], [1 if self.is_share else np.inf]], len(scale.units), axis=1)
            )
            if ((kept := np.clip(predictions, zero, highest)) != predictions).any():
                losses = self.objective(kept, labels, scale.units)[0]
        return losses, derivatives.astype(outputs.dtype)

    def typical(self, losses: np.ndarray) -> float:
        """A robust scale leaves out the largest quarter, or wild targets would pass for noise in all the rows."""
        is_robust = isinstance(self.normalizer, RobustNormalizer)
        return super().typical(np.sort(losses)[: len(losses) - len(losses) // 4] if is_robust else losses)

    def _predicted(self, outputs: Array, exposures: Array) -> Array:
        values = self.on_own_scale(outputs)
        return np.exp(values) * (1 if exposures is None else exposures) if self.has_log_link else values

    def predict(self, outputs: Array, exposures: Array = None, thresholds: Thresholds = None) -> Array:
        values = self._predicted(outputs, exposures)
        return values[:, 0] if self.is_scalar and not self.objective.levels else values

    def mean_of_members(self, outputs: Array) -> Array:
        return classification.log_mean_exp(outputs) if self.has_log_link else outputs.mean(axis=0)

    def _apart(self, values: np.ndarray) -> Any:
        """Split labels in their own units into the targets and any exposures."""
        return (values, None) if self.exposure is None else np.hsplit(values, 2)

    def totals(self, scored: Scored) -> RegressionTotals:
        """Of several quantiles, the one nearest the median counts."""
        targets, exposures = self._apart(self.normalizer.denormalize(scored.labels))
        predictions = self._predicted(scored.outputs, exposures)
        if levels := self.objective.levels:
            predictions = predictions[:, [np.abs(np.subtract(levels, 0.5)).argmin()]]
        return RegressionTotals.of(predictions, targets, scored.weights)

    def sums(self, scored: Scored, loss: float) -> dict[str, Any]:
        sums = super().sums(scored, loss)
        if self.objective.levels:
            sums["coverage"] = scored.weights @ (self.restored(scored.labels) <= self.predict(scored.outputs))
        return sums

    def for_own_metrics(self, scored: Scored) -> tuple[np.ndarray, np.ndarray, None]:
        targets, exposures = self._apart(self.restored(scored.labels))
        return targets[:, 0] if self.is_scalar else targets, self.predict(scored.outputs, exposures), None


def not_numeric(name: str, kind: pa.DataType) -> DataError:
    remedy = Advice("use a classifier such as MLPClassifier or LogisticRegression.", "pass --task classification.")
    return DataError(Message(f"Label column {name!r} is {kind}, but a regression needs numbers. Cast it, or ", remedy))
