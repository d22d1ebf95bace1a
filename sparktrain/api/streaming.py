"""Keeping a model learning from a Structured Streaming frame."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparktrain.api.fitted_model import FittedModel
from sparktrain.api.folders import open_folder
from sparktrain.api.loading import load
from sparktrain.models.base import Model
from sparktrain.storage import model_format

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparktrain.api.masters import SparkMaster

Position = dict[str, Any]
logger = logging.getLogger("sparktrain")
_FIRST_SAVE = "first-save"  # While this file is there, tensors with no manifest are those of a killed first save.


class StreamLearner:
    """A function for ``foreachBatch``. It trains the model further on each batch, and saves it with the batch's number.

    After a restart it goes on from the saved model, and skips a batch that Spark delivers again.

    Args:
        model: What to start from while ``path`` holds no model: a fitted one, or one for the first batch to fit.
        path: The folder of the latest model, which ``load`` opens.
        arguments: Those of the master's ``fit``. By default a batch is one epoch, and none of it is held out.

    Attributes:
        fitted: The latest model, or ``None`` before there is one.

    Example:
        >>> import os
        >>> rows = spark.createDataFrame([(1, "low"), (2, "low"), (8, "high"), (9, "high")] * 25, ["x", "label"])
        >>> rows.write.parquet(os.path.abspath("arriving"))
        >>> stream = spark.readStream.schema(rows.schema).parquet(os.path.abspath("arriving"))
        >>> master = st.ParameterAveragingTrainingMaster(num_workers=2, seed=0)
        >>> learner = st.StreamLearner(master, st.LogisticRegression(), "latest", label="label")
        >>> stream.writeStream.foreachBatch(learner).trigger(availableNow=True).start().awaitTermination()
        >>> st.load("latest").predict({"x": [3, 7]}).tolist()
        ['low', 'high']
    """

    def __init__(
        self, master: SparkMaster, model: Model | FittedModel, path: str | os.PathLike[str], **arguments: Any
    ) -> None:
        if refused := [name for name in ("checkpoint_dir", "resume") if name in arguments]:
            raise ValueError(f"A stream's model is saved in path after each batch. Leave {refused[0]} out.")
        self._master, self._model, self._path = master, model, path
        self._arguments = {"epochs": 1, "validation": 0, **arguments}
        # The latest model, with the revision of the save that it came from. ``fitted`` may be read on any thread.
        self._latest: tuple[FittedModel | None, str | None] = (model if isinstance(model, FittedModel) else None, None)
        self._refresh()

    @property
    def fitted(self) -> FittedModel | None:
        return self._refresh()[0]

    def _refresh(self) -> tuple[FittedModel | None, Position | None]:
        """Return the folder's model and position.

        It looks each time, as a Connect server runs a copy of this object.
        """
        folder, (fitted, known) = open_folder(self._path), self._latest
        try:
            revision = model_format.revision(folder)
        except FileNotFoundError:
            if any(map(model_format.is_tensors, names := folder.names())) and _FIRST_SAVE not in names:
                raise FileNotFoundError(
                    f"{self._path} holds a model's tensors but no {model_format.MANIFEST}, so the stream cannot go on "
                    "from it. Restore that file, or choose an empty folder to start anew."
                ) from None
            return fitted, None
        if fitted is None or revision != known:
            given = self._model.model if isinstance(self._model, FittedModel) else self._model
            fitted = load(self._path, module=given if given.is_users_code else None, loss=given.own_loss)
            if type(fitted.model) is not type(given):
                raise ValueError(f"{self._path} holds a {fitted.model!r}, and not a {given!r}. Choose an empty folder.")
            self._latest = fitted, revision
        return fitted, fitted.config.get("stream")

    def __call__(self, batch: DataFrame, batch_id: int) -> None:
        (fitted, learned), position = self._refresh(), _position(batch, batch_id)
        is_another_query = learned is not None and not _is_same_query(learned, position)
        if is_another_query:
            logger.warning("The model in %s goes on with another query. Rows that both read count twice.", self._path)
        elif learned and batch_id < learned["batch"]:
            raise ValueError(
                f"The model in {self._path} has learned up to batch {learned['batch']}, but the stream is at "
                f"{batch_id}. Give the query the checkpointLocation that it had, or give the learner another path."
            )
        elif learned and batch_id == learned["batch"]:
            logger.info("Batch %d was learned before the restart, and is skipped", batch_id)
            batch.write.format("noop").mode("overwrite").save()  # A stateful query commits only what has been read.
            return
        if not batch.isEmpty():
            self._save(self._master.fit(fitted or self._model, batch, **self._arguments), position)
        elif fitted and is_another_query:  # Its next batches must not be held against the earlier query's number.
            self._save(fitted, position)

    def _save(self, fitted: FittedModel, position: Position) -> None:
        """Save the model with its position, so that the two appear together or not at all."""
        folder, fitted = open_folder(self._path), replace(fitted, config={**fitted.config, "stream": position})
        if model_format.MANIFEST not in (names := folder.names()):
            folder.write(_FIRST_SAVE, b"1")
            names.append(_FIRST_SAVE)
        fitted.save(self._path, overwrite=True)
        self._latest = fitted, model_format.revision(folder)
        if _FIRST_SAVE in names:
            folder.delete(_FIRST_SAVE)


def _position(batch: DataFrame, batch_id: int) -> Position:
    """Return the batch's number and its query's id. Spark Connect hides the id, so a checksum of the rows stands in."""
    from pyspark.sql import functions as F

    from sparktrain.spark.session.detect import cluster_of

    if query := cluster_of(batch.sparkSession).streaming_query_id():
        return {"query": query, "batch": batch_id}
    rows = batch.toDF(*(f"c{place}" for place in range(len(batch.columns))))
    hashable = [F.col(name).cast("string") if re.search("map<|variant", kind) else name for name, kind in rows.dtypes]
    total = rows.select(F.sum(F.xxhash64(*hashable).cast("decimal(38)"))).collect()[0][0]
    return {"query": None, "batch": batch_id, "checksum": str(total or 0)}


def _is_same_query(learned: Position, now: Position) -> bool:
    """Whether a batch comes from the query that the model last learned from.

    Without both ids, a repeated number must come with the same rows, and any other batch 0 starts a new query.
    """
    if learned["query"] and now["query"]:
        return learned["query"] == now["query"]
    if now["batch"] == learned["batch"] and "checksum" in learned and "checksum" in now:
        return learned["checksum"] == now["checksum"]
    return now["batch"] > 0
