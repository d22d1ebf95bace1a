"""A fitted model as an ONNX graph, from raw columns to predictions."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparktrain.data import arrow
from sparktrain.data.batch import matrix_of
from sparktrain.data.columns.base import Field
from sparktrain.data.columns.numbers import NumberColumn
from sparktrain.data.columns.ports import GraphInput, plain
from sparktrain.data.columns.tensors import fed_tensor
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.inputs import Input
from sparktrain.data.symbolic import Array, take
from sparktrain.errors import Message, needing, option
from sparktrain.inference.predictor import Predictor
from sparktrain.version import VERSION

if TYPE_CHECKING:
    from sparktrain.inference.serving.tracing import Graph

_MOST_BYTES = 2**31 - 2**24  # Protobuf's limit, less some for the nodes.
_ROWS = "rows"


def inputs_for(encoder: Encoder, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    fed: dict[str, np.ndarray] = {}
    if part := encoder.preprocessed:
        for tensor, values in zip(part.arrays.values(), part.encoded(part.read(batch)), strict=True):
            ports = tensor.graph_input().ports
            fed |= {port.name: array for port, array in zip(ports, fed_tensor(ports, values), strict=True)}
    features = [own for plain in encoder.plain_inputs.values() for own in plain.features if not own.is_left_out]
    for feature in [*features, *_exposure(encoder)]:
        column = feature.graph_input()
        fed |= dict(zip((port.name for port in column.ports), column.feed(batch[feature.column]), strict=True))
    return fed


def _exposure(encoder: Encoder) -> list[NumberColumn]:
    return [] if encoder.exposure is None else [NumberColumn(column=encoder.exposure)]


def serialized(predictor: Predictor, *, preprocessed: bool) -> bytes:
    with needing("onnx", "to_onnx"):
        from sparktrain.inference.serving.tracing import Graph

    if (size := 4 * (predictor.state.size + predictor.state.buffers.size + predictor.model.frozen_size)) > _MOST_BYTES:
        raise ValueError(f"The model takes {size / 2**30:.1f} GB, but an ONNX file holds 2. Serve it with st.load.")
    if predictor.model.sees_padding and not predictor.encoder.preprocessed:
        raise ValueError(
            "Padding changes the module's outputs, and a graph takes padded rows, so its answers would not be "
            "predict's. Have the module ignore padding by its mask and fit again, or serve it with st.load."
        )
    graph, encoder, names = Graph(), predictor.encoder, _output_names(predictor)
    read = _InputAdder(graph, preprocessed, taken=list(names.values()))
    with np.errstate(all="ignore"):
        outputs = _outputs(predictor, read)
        exposures = next((read(column.graph_input()).numbers[:, None] for column in _exposure(encoder)), None)
        exposures = None if exposures is None else np.where(exposures > 0, exposures, np.nan)
        for (kind, head), name in names.items():
            labels, own = encoder.heads[head], outputs[head]
            value = (
                labels.probabilities(own)
                if kind == "probability"
                else labels.predict(own, exposures, predictor.thresholds)
            )
            if kind == "prediction" and labels.classes is not None:
                value = take(_classes(labels.classes), value)
            graph.output(name, value, [_ROWS, f"{name} length"] if labels.is_ragged else [_ROWS])
    model = graph.model(producer_name="sparktrain", producer_version=VERSION)
    for (kind, head), name in names.items():
        if kind == "probability":
            listed = json.dumps(encoder.heads[head].values, default=str)
            model.metadata_props.add(key=name.replace(kind, "classes", 1), value=listed)
    return model.SerializeToString()


def _classes(classes: pa.Array) -> np.ndarray:
    return arrow.from_lists(classes) if pa.types.is_boolean(classes.type) else plain(classes)


def _output_names(predictor: Predictor) -> dict[tuple[str, str], str]:
    is_one = predictor.encoder.label_names is None
    return {score: score[0] if is_one else ".".join(score) for score in predictor.types(["prediction", "probability"])}


class _InputAdder:
    """Adds a column's inputs to the graph, once however often it is read."""

    def __init__(self, graph: Graph, preprocessed: bool, taken: Sequence[str]) -> None:
        self._graph, self._preprocessed, self._taken = graph, preprocessed, taken
        self._symbols: dict[str, Any] = {}

    def __call__(self, column: GraphInput) -> Any:
        if column.obstacle:
            name = column.ports[0].name.rpartition(".")[0] if column.ports[1:] else column.ports[0].name
            self.require_preprocessed(f"Column {name!r} {column.obstacle}")
        for name, example, meaning, is_padded in column.ports:
            if name in self._taken:
                raise ValueError(
                    f"Column {name!r} has the name of one of the graph's outputs. Rename it, and fit again."
                )
            if name not in self._symbols:
                free = [_ROWS, f"{column.ports[0].name} length"] if is_padded else [_ROWS]
                self._symbols[name] = self._graph.input(name, example, free, meaning)
            elif self._symbols[name].dtype != example.dtype:
                raise ValueError(f"Column {name!r} is read in two types, but a graph's input has one. Fit on a copy.")
        return column.read(*(self._symbols[port.name] for port in column.ports))

    def no_code(self) -> Field:
        """A field that sets no flag in any row."""
        first = next(iter(self._symbols.values()))
        rows = self._graph.node("Shape", [first], [first.shape[0]], end=1)
        return Field(code=self._graph.node("Expand", [np.array([-1]), rows], np.full(first.shape[0], -1)))

    def require_preprocessed(self, cause: str) -> None:
        if not self._preprocessed:
            remedy = " for a graph that starts after that step. FittedModel.onnx_inputs makes its inputs from raw rows."
            raise ValueError(
                Message(f"{cause}, which ONNX cannot express. Pass ", option("preprocessed", True), remedy)
            )


def _encoded(part: Input, read: _InputAdder) -> Any:
    """The input's batch, or its tensor."""
    found = {column: read(column.graph_input()) for column in part.features if not column.is_left_out}
    fields = [found[column] if column in found else read.no_code() for column in part.features]
    try:
        return fields[0] if part.kind == "tensor" else part.assemble(fields)
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"normalize= is your own code, which ONNX cannot express ({error}). Fit with one of sparktrain's."
        ) from error


def _outputs(predictor: Predictor, read: _InputAdder) -> Mapping[str, Array]:
    encoder, network = predictor.encoder, predictor.network()
    if encoder.preprocessed:
        read.require_preprocessed("The model's preprocess is a Python function")
    inputs = [_encoded(part, read) for part in encoder.network_inputs.values()]
    if predictor.model.is_users_code:
        outputs = network.traced(encoder.joined(list(map(matrix_of, inputs))))
    else:
        outputs = network.forward(inputs[0])
    return outputs if isinstance(outputs, dict) else dict.fromkeys(encoder.heads, outputs)
