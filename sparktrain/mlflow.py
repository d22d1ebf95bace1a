"""A fitted model as an MLflow model. Its pyfunc takes raw rows, and needs neither Spark nor Java."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sparktrain import checks
from sparktrain.api.fitted_model import FittedModel
from sparktrain.api.loading import load
from sparktrain.errors import needing

with needing("mlflow", "sparktrain.mlflow"):
    import mlflow
    from mlflow import pyfunc

    from sparktrain.tracking import mlflow_rows, mlflow_signature

__all__ = ["load_model", "log_model", "save_model"]
_LIBRARIES = ("numpy", "pandas", "pyarrow", "safetensors", "scipy", "threadpoolctl")
_TRUSTED, _PROBABILITIES = "trusted", "probabilities"  # Empty marker files in the model's folder.


def save_model(
    fitted: FittedModel,
    path: str | os.PathLike[str],
    *,
    probabilities: bool = False,
    trust: bool = False,
    **options: Any,
) -> None:
    """Write an MLflow model folder. It holds a copy of sparktrain, so the server need not install it.

    Args:
        probabilities: Have the pyfunc return a table with ``prediction`` and ``probability``, and not just an array.
        trust: A PyTorch module is code. This says that whoever loads the MLflow model may run it.
        options: Those of ``mlflow.pyfunc.save_model``, whose ``signature`` and ``input_example`` come from the
            model unless you give them.
    """
    checks.instance("The model", fitted, FittedModel, "a fitted model (an estimator's gives one with to_local())")
    if fitted.model.is_users_code and not trust:
        raise ValueError("Loading this model will run its PyTorch module's code. Pass trust=True to allow that.")
    if probabilities and fitted.encoder.class_labels is None:
        raise ValueError("probabilities=True is for a classifier with one label. Leave it out.")
    libraries = _LIBRARIES + (("torch", "cloudpickle") if fitted.model.is_users_code else ())
    libraries += ("keras",) * hasattr(fitted.model, "trained_keras")
    if options.get("signature") is None and fitted.encoder.events:
        options["signature"] = mlflow_signature.of_histories(fitted)
    if options.get("signature") is None:
        options["signature"] = mlflow_signature.signature_of(fitted, probabilities=probabilities)
        if options.get("input_example") is None:
            options["input_example"] = mlflow_signature.example_of(fitted)
    if not options.keys() & {"pip_requirements", "conda_env"}:
        pinned = [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in libraries]
        options["pip_requirements"] = [*pinned, *(options.pop("extra_pip_requirements", None) or ())]
    code = [str(Path(__file__).parent), *(options.pop("code_paths", None) or ())]
    with tempfile.TemporaryDirectory() as scratch:
        fitted.save(folder := Path(scratch, "sparktrain"))
        for name, is_set in ((_TRUSTED, trust), (_PROBABILITIES, probabilities)):
            if is_set:
                (folder / name).touch()
        pyfunc.save_model(os.fspath(path), loader_module=__name__, data_path=str(folder), code_paths=code, **options)


def log_model(fitted: FittedModel, name: str = "model", **options: object) -> mlflow.models.model.ModelInfo:
    """Log the model to the active run, and return MLflow's ``ModelInfo``.

    It takes the options of ``save_model``, and ``registered_model_name``.
    """
    is_named = int(mlflow.__version__.partition(".")[0]) >= 3
    where = {"artifact_path": None, "name": name} if is_named else {"artifact_path": name}
    return mlflow.models.Model.log(**where, flavor=sys.modules[__name__], fitted=fitted, **options)


def load_model(model_uri: str, **options: Any) -> FittedModel:
    """Load the ``FittedModel`` itself. It takes the options of ``st.load``, and runs no code unless told to."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = mlflow.artifacts.download_artifacts(model_uri, dst_path=scratch)
        return load(Path(folder, "data/sparktrain"), **options)


class _PyFunc:
    def __init__(self, folder: Path) -> None:
        self._fitted = load(folder, trust=(folder / _TRUSTED).exists())
        self._has_probabilities = (folder / _PROBABILITIES).exists()

    def get_raw_model(self) -> FittedModel:
        return self._fitted

    def predict(self, rows: Any, params: Mapping[str, Any] | None = None) -> np.ndarray | pd.DataFrame:
        if self._fitted.encoder.events:
            return self._recommended(pd.DataFrame(rows), (params or {}).get("k", 10))
        rows = mlflow_rows.restored(rows, self._fitted.encoder) if isinstance(rows, pd.DataFrame) else rows
        prediction = self._fitted.predict(rows)
        if not self._has_probabilities:
            return prediction
        probability = np.asarray(self._fitted.predict_proba(rows)).tolist()
        return pd.DataFrame({"prediction": prediction, "probability": probability})

    def _recommended(self, visitors: pd.DataFrame, k: int) -> pd.DataFrame:
        def listed(ids: Any) -> list[Any]:
            return list(ids) if pd.api.types.is_list_like(ids) else [] if pd.isna(ids) else [ids]

        found = [
            self._fitted.recommend(k=k, history=listed(row["history"]), exclude=listed(row.get("exclude")))
            for row in visitors.to_dict("records")
        ]
        lists = [[top.iloc[:, 0].tolist(), top["score"].tolist()] for top in found]
        return pd.DataFrame(lists, columns=["items", "scores"])


def _load_pyfunc(path: str) -> _PyFunc:
    return _PyFunc(Path(path))
