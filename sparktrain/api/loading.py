"""From a saved folder back to a fitted model."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from sparktrain import checks
from sparktrain.api.fitted_model import NOTES, FittedModel
from sparktrain.api.folders import open_folder
from sparktrain.data.heads.losses.own import LossFunction, OwnLoss
from sparktrain.models.regression import Regression
from sparktrain.models.signature import Signature
from sparktrain.models.stored import StoredTorchModel
from sparktrain.storage import model_format
from sparktrain.training.observers.stats import Event, SparkTrainingStats


def load(
    path: str | os.PathLike[str], *, module: object = None, trust: bool = False, loss: LossFunction | None = None
) -> FittedModel:
    """Open a model that ``FittedModel.save`` wrote, or a checkpoint. A local path needs no Spark.

    Args:
        module: For a ``TorchModel``: a module built like the trained one, a function that builds it, or a
            ``TorchModel`` that also brings the loss and any ``preprocess``. For a ``KerasModel``: the same in
            Keras. All its weights come from the file.
        trust: Unpickle the saved module in place of ``module``. This runs the file's code; nothing else ever does.
        loss: For a regressor whose loss is your own function: that function. Predicting does not need it.
    """
    fitted = from_stored(*model_format.read(open_folder(path)), module, trust=trust)
    if loss is None:
        return fitted
    if not (isinstance(fitted.model, Regression) and isinstance(fitted.model.objective, OwnLoss) and callable(loss)):
        raise ValueError(f"loss= is for the function that a regressor was fitted with, but this is {fitted.model!r}.")
    return replace(fitted, model=replace(fitted.model, loss=loss), encoder=fitted.encoder.with_loss(loss))


def _adapter(stored: StoredTorchModel) -> Any:
    if stored.is_keras:
        from sparktrain.keras import KerasModel

        return KerasModel
    from sparktrain.torch import TorchModel

    return TorchModel


def from_stored(parts: dict[str, Any], notes: dict[str, Any], module: object, *, trust: bool) -> FittedModel:
    if isinstance(parts["model"], StoredTorchModel):
        kind = _adapter(parts["model"])
        from sparktrain.torch.loading import restore

        signature = Signature.of(parts["encoder"])
        model = restore(kind, parts["model"], signature, module, trust=checks.flag("trust", trust))
        parts |= {"model": model, "encoder": parts["encoder"].with_function(model.preprocess)}
    elif module is not None:
        raise ValueError(f"module= is for a saved TorchModel, but this is {parts['model']!r}. Leave it out.")
    stats = SparkTrainingStats(Event(*event) for event in notes["stats"])
    parts.pop("resume", None)
    return FittedModel(**parts, **{name: notes[name] for name in NOTES if name in notes}, stats=stats)
