"""A language model's loss for each token, and its perplexity."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain.metrics.classification import ClassificationTotals
from sparktrain.serialization import storable

_LOGITS_AT_ONCE = 2**20


@storable
@dataclass(frozen=True, eq=False)
class TokenTotals:
    """Totals over any set of tokens, so that its metrics do not depend on how the rows are batched."""

    loss: float
    tokens: float
    classes: ClassificationTotals | None = None  # Where the tokens are a column of labels.

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> TokenTotals:
        loss, size = 0.0, max(_LOGITS_AT_ONCE // logits.shape[1], 1)
        for part in (slice(start, start + size) for start in range(0, len(labels), size)):
            shifted = logits[part] - logits[part].max(axis=1, keepdims=True)
            own = shifted[np.arange(len(shifted)), labels[part]]
            loss += float((np.log(np.exp(shifted).sum(axis=1, dtype=np.float64)) - own) @ weights[part])
        return cls(loss, float(weights.sum()), ClassificationTotals.of(logits, labels, weights))

    def merge(self, other: TokenTotals) -> TokenTotals:
        classes = self.classes and other.classes and self.classes.merge(other.classes)
        return TokenTotals(self.loss + other.loss, self.tokens + other.tokens, classes)

    def metrics(self) -> dict[str, Any]:
        loss = self.loss / self.tokens if self.tokens else math.nan
        others = self.classes.metrics() if self.classes else {"loss": loss, "tokens": int(self.tokens)}
        with np.errstate(over="ignore"):
            return {**others, "perplexity": float(np.exp(loss))}
