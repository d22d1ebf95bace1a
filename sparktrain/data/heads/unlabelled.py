"""What stands in the label's place when the user's module returns its own loss."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparktrain.data.heads.base import Scored, Thresholds
from sparktrain.data.heads.no_labels import NoLabels
from sparktrain.data.symbolic import Array
from sparktrain.metrics.tokens import TokenTotals
from sparktrain.serialization import storable


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class Unlabelled(NoLabels):
    """Its prediction is a vector that the user picked from what the module returns, if they picked one."""

    predicts: bool = False

    task = "unlabelled"

    @property
    def outputs(self) -> int:
        return 0

    @property
    def prediction_type(self) -> pa.DataType:
        return pa.list_(pa.float64())

    def require_predictions(self) -> None:
        if not self.predicts:
            raise TypeError(
                "The model was fitted with label=None, and so has no predictions. Call evaluate, or take the module "
                "from to_torch(). To predict a vector for each row, fit it as TorchModel(module, output=...)."
            )

    def predict(self, outputs: Array, exposures: Array = None, thresholds: Thresholds = None) -> Array:
        return outputs.astype(np.float64)

    def totals(self, scored: Scored) -> TokenTotals | None:
        """A language model is scored by its total loss and its tokens, and any other module by nothing."""
        return TokenTotals(*scored.outputs[0].tolist()) if len(scored.outputs) else None
