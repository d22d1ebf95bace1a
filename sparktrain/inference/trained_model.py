"""A trained model in this process: its weights, its records, and predictions for local rows."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparktrain import checks
from sparktrain.data import arrow
from sparktrain.data.batch import matrix_of
from sparktrain.data.columns.categories import CategoryColumn
from sparktrain.data.columns.ids import IdColumn
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.local_tables import local_batches
from sparktrain.data.heads.tensors import MOST_PROBABILITIES
from sparktrain.data.heads.unlabelled import Unlabelled
from sparktrain.data.limits import MAX_WIDTH
from sparktrain.errors import DataError
from sparktrain.inference.calibration import Calibration
from sparktrain.inference.drift import Profile
from sparktrain.inference.predictor import Predictor
from sparktrain.inference.recommending import local
from sparktrain.inference.recommending.kinds import ByHistory, factors
from sparktrain.inference.serving import history_graph, onnx_model
from sparktrain.inference.serving.single_row import RowScorer
from sparktrain.models.base import Model
from sparktrain.models.factorization import MatrixFactorization
from sparktrain.models.history.network import HistoryNetwork
from sparktrain.models.row_table import RowTable
from sparktrain.models.signature import Signature
from sparktrain.storage.folders import LocalFolder, is_uri
from sparktrain.training.observers.records import StatsStorageRouter
from sparktrain.training.observers.stats import SparkTrainingStats
from sparktrain.training.state import State

if TYPE_CHECKING:
    import pandas as pd


class _Rows(list[dict[str, Any]]):
    def to_pandas(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self)


def _vectors_table(ids: pa.Array, vectors: np.ndarray) -> pa.Table:
    return pa.table({"id": ids, "vector": pa.FixedSizeListArray.from_arrays(vectors.flatten(), vectors.shape[1])})


@dataclass(kw_only=True, eq=False, repr=False)
class TrainedModel:
    """All of a ``FittedModel`` that needs neither Spark, nor storage, nor a report."""

    model: Model
    encoder: Encoder
    state: State
    history: list[dict[str, Any]]
    rounds: list[dict[str, Any]]
    stats: SparkTrainingStats
    config: dict[str, Any]
    class_balance: dict[str, dict[str, Any]]
    best_epoch: int | None = None
    evaluation: dict[str, Any] | None = None
    records: StatsStorageRouter | None = field(default=None)
    thresholds: list[float] | None = None
    calibration: Calibration | None = None
    profile: Profile | None = None

    def __post_init__(self) -> None:
        self.history, self.rounds = _Rows(self.history), _Rows(self.rounds)

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.model, self.encoder, self.state.for_scoring(), self.thresholds, self.calibration)

    @property
    def signature(self) -> Signature:
        return Signature.of(self.encoder)

    @property
    def weight_table(self) -> RowTable:
        """A linear model's weights, with a row for each feature and then one for any intercept."""
        tables = self.state.tables
        return tables[0] if tables else RowTable.of_dense(self.state.parameters.reshape(-1, self.signature.outputs))

    @property
    def dense_state(self) -> State:
        """The state with every parameter in the flat vector."""
        if not (self.state.tables and self.model.is_linear):
            return self.state
        weights = self.weight_table.dense(self.signature.inputs + self.model.needs.has_intercept)
        return replace(self.state, parameters=weights.ravel(), tables=())

    @property
    def flat_parameters(self) -> np.ndarray:
        """A copy of all parameters. A linear model's are the encoded features' weights in order, then any intercept."""
        if self.dense_state.tables:
            return np.concatenate([values.ravel() for values in self.named_parameters.values()])
        return self.dense_state.parameters.copy()

    @property
    def named_parameters(self) -> dict[str, np.ndarray]:
        state = replace(self.dense_state, tables=[replace(t, values=t.values.copy()) for t in self.dense_state.tables])
        return dict(state.network(self.model.on_cpu(), self.signature).named_parameters)

    @property
    def sparse_parameters(self) -> dict[str, Any]:
        """A linear model's ``named_parameters``, with the weights as a SciPy array. It works at any width."""
        if not self.model.is_linear:
            raise TypeError(f"{self.model!r} is not a linear model. Its weights are in named_parameters.")
        signature, table = self.signature, self.weight_table
        is_weight = table.keys < signature.inputs
        rows, outputs = np.nonzero(table.values * is_weight[:, None])
        entries = table.values[rows, outputs], (table.keys[rows], outputs)
        named = {"weights_0": sparse.csc_array(entries, shape=(signature.inputs, signature.outputs))}
        return {**named, "bias_0": table.values[~is_weight].sum(axis=0)} if self.model.needs.has_intercept else named

    @property
    def classes(self) -> Any:
        """The labels in the order of the probabilities; ``None`` for a regression.

        They are sorted, unless a module's ``config.id2label`` orders them. For named labels, this and the predictions
        are dicts by name.
        """
        heads = self.encoder.heads.items()
        return self._by_head({name: head.values for name, head in heads})

    def _by_head(self, values: dict[str, Any]) -> Any:
        return next(iter(values.values())) if self.encoder.label_names is None else values

    @property
    def feature_names(self) -> list[str]:
        """A name for each encoded feature."""
        if (width := self.signature.inputs) > MAX_WIDTH:
            raise ValueError(f"The model has {width:,} features, too many to name. Use describe_columns().")
        return [name for feature in self.encoder.given_features for name in feature.names()]

    def describe_columns(self) -> list[dict[str, Any]]:
        """For each feature column: its ``kind``, ``width``, ``nulls`` in training, and ``treatment`` in words."""
        return self.encoder.describe()

    def embeddings(self, column: str, *, history: object = None) -> pa.Table:
        """A table of each ``id`` of that column with its ``vector``, in the order of their rows.

        A ``MatrixFactorization``'s carry its biases in two more numbers, so a user's times an item's is ``predict``.
        A ``HistoryRecommender``'s carry the bias in one more, and its users' come from the local table ``history``.
        """
        if history is not None or (self.encoder.events and column == self.encoder.query):
            return self._user_embeddings(column, history)
        kinds = (IdColumn, CategoryColumn) if self.model.needs.ids and self.model.needs.ids.most_flags else (IdColumn,)
        found = {own.column: own for own in self.encoder.features if isinstance(own, kinds)}
        if column not in found or (name := self.model.table_of(column)) is None:
            embedded = checks.listing([other for other in found if self.model.table_of(other)]) or "none"
            raise ValueError(f"Column {column!r} is not one of the model's embedded ids, which are {embedded}.")
        feature, tables = found[column], {own.name: own.values for own in self.state.tables}
        if isinstance(feature, IdColumn) and isinstance(self.model, MatrixFactorization):
            ids, vectors = feature.ids_of(), factors(self.predictor, feature)[1:]
        elif isinstance(feature, IdColumn) and isinstance(
            network := self.encoder.events and self.predictor.network(), HistoryNetwork
        ):
            ids, vectors = feature.ids_of(), network.item_vectors[1:]
        elif isinstance(feature, IdColumn):
            ids, table = feature.ids_of(), tables[name] if name in tables else self.named_parameters[name]
            vectors = table[1 : 1 + len(ids)]
        else:
            assert isinstance(feature, CategoryColumn) and feature.categories is not None
            before = self.signature.layout.spans[: self.encoder.given_features.index(feature)]
            places = sum(span.flags for span in before) + np.flatnonzero(feature.categories.is_valid())
            ids, vectors = feature.categories.drop_null(), self.named_parameters["flag_embeddings"][places]
        return _vectors_table(ids, vectors)

    def _user_embeddings(self, column: str, history: object) -> pa.Table:
        if not self.encoder.events or column != self.encoder.query:
            raise ValueError(f"history is for the users of a HistoryRecommender, and not for {column!r}. Leave it out.")
        users, histories = local.histories(recommender := ByHistory(self.predictor, 1), history) or ()
        return _vectors_table(users, recommender.vectors(histories)[0])

    def predict(self, data: object) -> Any:
        """Each row's label or targets, in the label column's own values.

        ``data`` is a pandas or Arrow table, a dict of columns, one or several rows as dicts, or a NumPy or SciPy
        matrix of the feature columns in order.
        """
        return self._scores(data, "prediction")

    def predict_proba(self, data: object) -> Any:
        """Each row's probability of each of ``classes``."""
        if not any(head.has_probabilities for head in self.encoder.labels):
            raise TypeError(
                f"{self.model!r} does not give each row a class, or an array of them with at most "
                f"{MOST_PROBABILITIES:,} probabilities, and so has no probabilities. Call predict."
            )
        return self._scores(data, "probability")

    @cached_property
    def _row_scorer(self) -> RowScorer | None:
        return (
            None if self.encoder.is_multi or isinstance(self.signature.head, Unlabelled) else RowScorer(self.predictor)
        )

    def _scores(self, data: object, kind: str) -> Any:
        self.predictor.require_row_scores()
        if isinstance(data, dict) and self._row_scorer and (found := self._row_scorer.scores(data, kind)) is not None:
            return found
        scores = self.predictor.scores(local_batches(data, self.encoder, self.encoder.input_columns), [kind])
        arrays = {name: arrow.from_lists(column) for (_, name), column in scores.items()}
        for name, labels in self.encoder.heads.items():
            if kind == "probability" and labels.values:  # Also with no rows.
                arrays[name] = arrays[name].reshape(-1, len(labels.values))
        return self._by_head(arrays)

    def encode(self, data: object) -> Any:
        """What the network gets for these raw rows: a matrix, or a ``MultiDataSet`` without labels.

        For a ``KerasModel`` the numbers stay as they came, because the model from ``to_keras`` scales them itself.
        """
        rows = self._one_batch(data, self.encoder.feature_columns)
        return matrix_of(self.model.for_export(self.encoder).encode_inputs(rows))

    def _one_batch(self, data: object, columns: list[str]) -> pa.RecordBatch:
        if not (batches := local_batches(data, self.encoder, columns)):
            raise DataError("The input is empty. Pass at least one row.")
        return batches[0]

    def to_onnx(self, path: str | os.PathLike[str], *, preprocessed: bool = False, k: int | None = None) -> Path:
        """Write an ONNX file that takes the raw columns, and gives ``prediction`` and any ``probability``.

        Args:
            preprocessed: Start after the steps that ONNX cannot express, such as hashing and ``preprocess``.
            k: For a ``HistoryRecommender``, whose graph takes histories: how many items it gives. By default, 10.
        """
        if is_uri(os.fspath(path)):
            raise ValueError(f"to_onnx writes a local file, but the path is the URI {path}. Copy it there after.")
        predictor = Predictor(
            self.model.on_cpu(), self.encoder, self.predictor.state, self.thresholds, self.calibration
        )
        if self.encoder.events:
            data = history_graph.serialized(predictor, checks.whole_number("k", 10 if k is None else k))
        elif k is not None:
            raise ValueError(f"k is for a HistoryRecommender, and this is {self.model!r}. Leave it out.")
        else:
            data = onnx_model.serialized(predictor, preprocessed=checks.flag("preprocessed", preprocessed))
        file = Path(path).expanduser()
        LocalFolder(str(file.parent)).write(file.name, data)
        return file

    def onnx_inputs(self, data: object) -> dict[str, np.ndarray]:
        """Raw rows as the inputs of the graph that ``to_onnx`` writes, ready for onnxruntime's ``run``."""
        self.predictor.require_row_scores()
        batch = self._one_batch(data, self.encoder.input_columns)
        if self.model.sees_padding and not all(map(np.all, self.encoder.encode_inputs(batch).features_masks.values())):
            raise DataError("These rows differ in length, and padding changes the module's outputs. Pass them singly.")
        return onnx_model.inputs_for(self.encoder, batch)

    def to_torch(self) -> Any:
        """A ``TorchModel``'s trained module: a new one, on the CPU and in eval mode. It takes what ``encode`` gives.

        Its outputs are in the targets' own units, and have any calibration.
        """
        if not hasattr(self.model, "to_torch"):
            raise TypeError(f"{self.model!r} is not a TorchModel. Its weights are in named_parameters.")
        return self.model.to_torch(self.encoder, self.state.values, self.state.tables, self.calibration)

    def to_keras(self) -> Any:
        """A ``KerasModel``'s trained model: a new one, which takes the columns' own numbers and scales them itself."""
        if not hasattr(self.model, "to_keras"):
            raise TypeError(f"{self.model!r} is not a KerasModel. Call to_onnx to take it elsewhere.")
        return self.model.to_keras(self.encoder, self.state.values, self.state.tables, self.calibration)

    @property
    def kept_record(self) -> dict[str, Any]:
        """The history's record of the best epoch, or else of the last."""
        return self.history[(self.best_epoch or 0) - 1] if len(self.history) >= (self.best_epoch or 1) else {}

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "records": None}
        state.pop("_row_scorer", None)
        return state

    def __repr__(self) -> str:
        last = self.kept_record
        shown = "".join(f", {name}={last[name]:.4g}" for name in ("loss", "val_accuracy", "val_rmse") if name in last)
        shown = shown if self.best_epoch is None else f", best_epoch={self.best_epoch}{shown}"
        return f"FittedModel({self.model!r}, parameters={self.state.size}, epochs={len(self.history)}{shown})"
