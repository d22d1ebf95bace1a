"""Spark's own ``save`` and ``load``: its usual ``metadata`` and, for a fitted model, the saved format in ``model``."""

from __future__ import annotations

from typing import TypeVar

from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReadable, MLReader, MLWritable

from sparktrain.api.loading import from_stored
from sparktrain.ml.packed import TRUST, is_trusted
from sparktrain.models.stored import StoredTorchModel
from sparktrain.spark.session.cluster import is_connect
from sparktrain.spark.session.files import session_folder
from sparktrain.spark.session.table_folder import TableFolder
from sparktrain.storage import model_format

M = TypeVar("M", bound=MLReadable)


class Writable(MLWritable):
    def write(self) -> DefaultParamsWriter:
        return _Writer(self)  # type: ignore[arg-type]


class _Writer(DefaultParamsWriter):
    def _handleOverwrite(self, path: str) -> None:
        """Spark's own needs the JVM."""
        if is_connect(self.sparkSession):
            TableFolder(self.sparkSession, path).delete()
        else:
            super()._handleOverwrite(path)

    def saveImpl(self, path: str) -> None:
        files = {}
        if hasattr(self.instance, "to_local"):
            fitted = self.instance.to_local()
            files = model_format.files_of(*fitted.stored_contents(fitted.model.stored()))
        super().saveImpl(path)
        for name, data in files.items():
            session_folder(self.sparkSession, f"{path}/model").write(name, data)


class ReadableModel(MLReadable[M]):
    @classmethod
    def read(cls) -> MLReader[M]:
        return _ModelReader(cls)


class _ModelReader(MLReader[M]):
    def __init__(self, kind: type) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> M:
        session = self.sparkSession
        metadata = DefaultParamsReader.loadMetadata(path, session if is_connect(session) else session.sparkContext)
        if metadata["class"] != f"sparktrain.ml.{self._kind.__name__}":
            raise ValueError(
                f"{path} holds a {metadata['class']}, not a {self._kind.__name__}. Load it with that class."
            )
        parts, notes = model_format.read(session_folder(session, f"{path}/model"))
        if isinstance(parts["model"], StoredTorchModel) and not is_trusted():
            raise ValueError(
                f"{path} holds a PyTorch module, which is code. If you trust it to run, call "
                f"spark.conf.set({TRUST!r}, 'true'). Or open its folder 'model' with st.load(path, module=...)."
            )
        model = self._kind(from_stored(parts, notes, None, trust=True))._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(model, metadata)
        return model
