"""A fit on Spark, from a DataFrame to the shards and back, whichever master trains them."""

from __future__ import annotations

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pyspark.sql import DataFrame

from sparktrain.algorithms.peers import Scheme
from sparktrain.api.fit import Fitting
from sparktrain.api.fitted_model import FittedModel
from sparktrain.checks import Auto
from sparktrain.data.encoding.encoder import ClassWeight
from sparktrain.data.encoding.schema import ColumnOptions, HashFeatures, NamedColumns, Names, require_like_training
from sparktrain.data.normalize import Normalizer
from sparktrain.mesh.options import MeshOptions
from sparktrain.models.base import Model
from sparktrain.spark import frames, tasks
from sparktrain.spark.session.cluster import Cluster, cluster_of
from sparktrain.spark.session.shipping import Shipment
from sparktrain.spark.session.slots import SlotRequirement
from sparktrain.spark.shards.base import Shards
from sparktrain.training.loop import Exchange
from sparktrain.training.options import FitOptions
from sparktrain.training.worker import Job

logger = logging.getLogger("sparktrain")


@dataclass(kw_only=True)
class SparkMaster(MeshOptions, FitOptions, ABC):
    _FITTING: ClassVar[type[Fitting]] = Fitting

    @abstractmethod
    def _room(self, cluster: Cluster) -> SlotRequirement | None:
        """What the workers need of the session, if they must all run at once."""

    @abstractmethod
    def _exchange(self, fitting: Fitting, job: Job, shards: Shards, shipment: Shipment) -> Exchange: ...

    def _standing(
        self, scheme: Scheme, room: SlotRequirement, fitting: Fitting, job: Job, shards: Any, shipment: Shipment
    ) -> Exchange:
        from sparktrain.spark.exchange.barrier import BarrierExchange  # A Connect client may have no RDDs to import.

        return BarrierExchange(shards, job, scheme, shipment, self, fitting.journal.stats, room)

    def fit(
        self,
        model: Model | FittedModel,
        df: DataFrame,
        *,
        features: Names | NamedColumns | None = None,
        label: Names | NamedColumns = "label",
        sample_weight: str | None = None,
        class_weight: ClassWeight = None,
        validation: DataFrame | float | None = None,
        epochs: int | Auto = "auto",
        normalize: str | Normalizer = "auto",
        normalize_target: str | Normalizer = "auto",
        categorical: Names | None = None,
        hash_features: HashFeatures = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> FittedModel:
        """Train ``model`` on ``df``, whose query runs once.

        Args:
            model: What to train. A fitted model is trained further, with its own columns and encoding.
            features: A column or a list of them. By default, all but the label and the weights. For a
                ``TorchModel``, a dict from input names to columns gives tensors that keep their types and shapes.
            label: The column to predict. A regression may have several, and a ``TorchModel`` a dict by output.
            sample_weight: A column of weights that are not negative.
            class_weight: ``"balanced"``, or a dict from label to weight. It multiplies the sample weights.
            validation: A frame, or the fraction of each class to hold out. It is scored after each epoch.
            epochs: Passes over the training rows.
            normalize: How numbers are scaled: ``"auto"``, ``"none"``, ``"standard"`` or another normalizer.
            normalize_target: The same for a regression's targets. Results are always in their own units.
            categorical: Columns whose numbers are codes and not amounts. Strings are always categories.
            hash_features: Columns of text or of very many values: their names, a dict from name to the number of
                buckets, or one number of buckets for all string columns that are not in ``categorical``.
            checkpoint_dir: A folder for checkpoints: a path on the driver, or a URI that Spark can write.
            resume: Go on from the latest whole checkpoint there. With none, the fit starts afresh.

        Raises:
            DataError: Before the first round, when a column is missing or holds something unusable.
            TrainingError: When code fails on the executors, or the model is too large for the driver.
            DivergenceError: When a round gives NaN or infinity. Its ``last_good`` is the model before that round.
        """
        options = replace(self)  # Checks options that were assigned since, and keeps later changes out of this fit.
        frames.require_batch_frame("The training data", df)
        columns = ColumnOptions(
            features=features,
            label=label,
            sample_weight=sample_weight,
            class_weight=class_weight,
            normalize=normalize,
            normalize_target=normalize_target,
            categorical=categorical,
            hash_features=hash_features,
        )
        time_zone = df.sparkSession.conf.get("spark.sql.session.timeZone") or "UTC"
        fitting = self._FITTING(
            options, model, columns, validation=validation, epochs=epochs, checkpoint_dir=checkpoint_dir, resume=resume
        )
        fitting.plan_encoder(frames.arrow_schema(df), time_zone)
        if not isinstance(fitting.validation, float | None):
            _check_validation_frame(fitting, fitting.validation)
        cluster = cluster_of(df)
        jobs = cluster.own_jobs(fitting.run_id)
        with fitting.journal.stats.timed("fit"), tasks.readable_errors(), ExitStack() as cleanup, jobs:
            options._run(cluster, fitting, df, cleanup)
        return fitting.fitted()

    def _run(self, cluster: Cluster, fitting: Fitting, df: DataFrame, cleanup: ExitStack) -> None:
        timed, room = fitting.journal.stats.timed, self._room(cluster)
        least = self.num_workers if self.repartition and self.num_workers != "auto" else 1
        slots = room.require(least) if room else cluster.slots
        with timed("check_executors"):
            shipment = Shipment(cluster)
            shipment.check(fitting.users_objects())
        with timed("ingest"):
            validation = None if isinstance(fitting.validation, float) else fitting.validation
            ingested = cluster.ingested(
                cluster, fitting.chunker(slots), df, validation, keeps_order=not self.shuffle_limit
            )
            cleanup.callback(_quietly, ingested.close)
            summary = ingested.summary()
            fitting.fit_encoder(summary)
        if fitting.model.is_users_code:  # A function may only now have built the module.
            shipment.check({"The model": fitting.model})

        workers = fitting.workers(ingested.shards, summary.rows)
        with timed("fill_shards"):
            shards = cluster.shards(ingested, workers, fitting.encoder, fitting.run_id)
            cleanup.callback(_quietly, shards.close)
            contents = shards.fill()

        exchange = self._exchange(fitting, fitting.make_job(contents), shards, shipment)
        cleanup.callback(_quietly, exchange.close)
        fitting.train(exchange)


def _check_validation_frame(fitting: Fitting, validation: Any) -> None:
    frames.require_batch_frame("validation, unless it is a fraction,", validation)
    encoder = fitting.encoder.for_columns(validation.columns)
    require_like_training(encoder, frames.arrow_schema(validation), "the validation frame", labelled=True)


def _quietly(close: Callable[[], None]) -> None:
    """A failure to clean up must cost neither the model nor the error that ended the fit."""
    try:
        close()
    except Exception as error:
        logger.warning("A fit's data stays on the cluster until the session ends, as removing it failed: %s", error)
