"""Keeping a model learning from a Structured Streaming frame."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any

from sparktrain.api.fitted_model import FittedModel
from sparktrain.api.folders import open_folder
from sparktrain.api.loading import load
from sparktrain.models.base import Model
from sparktrain.storage.model_format import MANIFEST

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparktrain.api.masters import SparkMaster

logger = logging.getLogger("sparktrain")


class StreamLearner:
    """A function for ``foreachBatch``. It trains the model further on each batch, and saves it with the batch's number.

    After a restart it goes on from the saved model, and skips a batch that Spark delivers again.

    Args:
        model: What to start from while ``path`` holds no model: a fitted one, or one for the first batch to fit.
        path: The folder of the latest model, which ``load`` opens.
        arguments: Those of the master's ``fit``. By default a batch is one epoch, and none of it is held out.

    Attributes:
        fitted: The latest model, or ``None`` before there is one.
    """

    def __init__(
        self, master: SparkMaster, model: Model | FittedModel, path: str | os.PathLike[str], **arguments: Any
    ) -> None:
        if refused := [name for name in ("checkpoint_dir", "resume") if name in arguments]:
            raise ValueError(f"A stream's model is saved in path after each batch. Leave {refused[0]} out.")
        self._master, self._model, self._path = master, model, path
        self._arguments = {"epochs": 1, "validation": 0, **arguments}
        self.fitted = model if isinstance(model, FittedModel) else None
        self._learned: dict[str, Any] | None = None
        if MANIFEST in open_folder(path).names():
            given = model.model if isinstance(model, FittedModel) else model
            self.fitted = load(path, module=given if given.is_users_code else None)
            if type(self.fitted.model) is not type(given):
                raise ValueError(f"{path} holds a {self.fitted.model!r}, and not a {given!r}. Choose an empty folder.")
            self._learned = self.fitted.config.get("stream")

    def __call__(self, batch: DataFrame, batch_id: int) -> None:
        query, learned = _query_id(batch), self._learned
        if learned and learned["query"] == query and batch_id <= learned["batch"]:
            if batch_id < learned["batch"]:
                raise ValueError(
                    f"The model in {self._path} has learned up to batch {learned['batch']}, but the stream is at "
                    f"{batch_id}. Give the query the checkpointLocation that it had, or give the learner another path."
                )
            logger.info("Batch %d was learned before the restart, and is skipped", batch_id)
            return
        if learned and learned["query"] != query:
            logger.warning("The model in %s goes on with another query. Rows that both read count twice.", self._path)
        if batch.isEmpty():
            return
        fitted = self._master.fit(self.fitted or self._model, batch, **self._arguments)
        fitted.config["stream"] = {"query": query, "batch": batch_id}
        fitted.save(self._path, overwrite=True)  # The weights and the number appear together or not at all.
        self.fitted, self._learned = fitted, fitted.config["stream"]


def _query_id(batch: DataFrame) -> str | None:
    """It lasts as long as the query's checkpoint. Spark Connect does not tell it."""
    from sparktrain.spark.session.cluster import is_connect

    return None if is_connect(batch) else batch.sparkSession.sparkContext.getLocalProperty("sql.streaming.queryId")
