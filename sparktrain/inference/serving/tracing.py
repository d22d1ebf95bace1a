"""Symbols that stand in for NumPy's arrays, and record what is done to them as an ONNX graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper, numpy_helper

OPSET, _ML_DOMAIN, _ML_OPSET, _IR_VERSION = 18, "ai.onnx.ml", 4, 10
_STRING_OPSET = 20
_OPERATORS = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.matmul: "MatMul",
    np.maximum: "Max",
    np.minimum: "Min",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.sign: "Sign",
    np.floor: "Floor",
    np.sqrt: "Sqrt",
    np.exp: "Exp",
    np.log: "Log",
    np.sin: "Sin",
    np.tanh: "Tanh",
    np.isnan: "IsNaN",
    np.equal: "Equal",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.bitwise_and: "And",
    np.invert: "Not",
}
_COMPOSED: dict[Any, Callable[..., Any]] = {
    np.cos: lambda x: np.sin(x + math.pi / 2),  # Runtimes took long to gain a Cos for doubles.
    np.square: lambda x: x * x,
    np.log1p: lambda x: np.log(1 + x),
    np.remainder: lambda x, y: x - np.floor(x / y) * y,
    np.copysign: lambda x, y: np.abs(x) * np.sign(y),
    np.logaddexp: lambda x, y: np.maximum(x, y) + np.log1p(np.exp(-np.abs(x - y))),
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    np.hstack: lambda parts: np.concatenate(parts, axis=1),
    np.stack: lambda parts, axis=0: np.concatenate([part[(slice(None),) * axis + (None,)] for part in parts], axis),
    np.shape: lambda x: x.shape,
    np.dot: lambda x, y: x @ y,
    np.take: lambda x, keys, axis: x.take(keys, axis),
    np.einsum: lambda subscripts, x, y: {"ij,ij->i": lambda: (x * y).sum(axis=1)}[subscripts](),
}


class Graph:
    def __init__(self) -> None:
        self._graph, self._functions = onnx.GraphProto(name="sparktrain"), list[onnx.FunctionProto]()
        self._opsets = {"": OPSET}
        self._names = (f"sparktrain/{number}" for number in itertools.count())
        self._constants: dict[tuple[int, np.dtype], tuple[object, str]] = {}  # Each is kept, so that its id stays its.

    def input(self, name: str, example: np.ndarray, free: Sequence[str], meaning: str) -> Symbol:
        """``free`` names the first axes, whose lengths may differ from the example's."""
        shape = [*free, *example.shape[len(free) :]]
        self._graph.input.append(helper.make_tensor_value_info(name, _type_of(example.dtype), shape, meaning))
        return Symbol(self, name, example)

    def output(self, name: str, value: Symbol, free: Sequence[str]) -> None:
        self._graph.node.append(helper.make_node("Identity", [value.name], [name]))
        shape = [*free, *value.shape[len(free) :]]
        self._graph.output.append(helper.make_tensor_value_info(name, _type_of(value.dtype), shape))

    def node(self, operator: str, inputs: Sequence[Any], example: Any, **attributes: Any) -> Symbol:
        name, names = next(self._names), [self._name(operand) for operand in inputs]
        self._graph.node.append(helper.make_node(operator, names, [name], **attributes))
        if operator in ("StringSplit", "TopK"):  # They also give counts or places.
            self._graph.node[-1].output.append(f"{name}/second")
        if operator == "LabelEncoder":
            self._graph.node[-1].domain, self._opsets[_ML_DOMAIN] = _ML_DOMAIN, _ML_OPSET
        if operator in ("StringConcat", "RegexFullMatch"):
            self._opsets[""] = _STRING_OPSET
        return Symbol(self, name, np.asarray(example))

    def typed(self, value: Any, dtype: np.dtype) -> Any:
        if isinstance(value, Symbol):
            return value.astype(dtype)
        return value if isinstance(value, np.ndarray) and value.dtype == dtype else np.asarray(value, dtype)

    def _name(self, value: Any) -> str:
        if isinstance(value, Symbol):
            return value.name
        array = np.asarray(value)
        if (key := (id(value), array.dtype)) not in self._constants:
            self._constants[key] = value, next(self._names)
            self._graph.initializer.append(numpy_helper.from_array(array, self._constants[key][1]))
        return self._constants[key][1]

    def call(self, model: onnx.ModelProto, inputs: Sequence[Symbol], examples: Sequence[np.ndarray]) -> list[Symbol]:
        """Put another model's graph into this one."""
        model = onnx.compose.add_prefix(model, f"{next(self._names)}/", rename_functions=False)
        for own, given in zip(model.graph.input, inputs, strict=True):
            self._graph.node.append(helper.make_node("Identity", [given.name], [own.name]))
        self._graph.node.extend(model.graph.node)
        self._graph.initializer.extend(model.graph.initializer)
        self._functions += model.functions
        for opset in model.opset_import:
            self._opsets[opset.domain] = max(opset.version, self._opsets.get(opset.domain, 0))
        return [
            Symbol(self, output.name, example) for output, example in zip(model.graph.output, examples, strict=True)
        ]

    def model(self, **fields: Any) -> onnx.ModelProto:
        opsets = [helper.make_opsetid(*opset) for opset in self._opsets.items()]
        fields |= {"opset_imports": opsets, "functions": self._functions, "ir_version": _IR_VERSION}
        return helper.make_model(self._graph, **fields)


class Symbol(NDArrayOperatorsMixin):
    """``example`` is what NumPy gives for a few rows, and so has the type and all the fixed lengths."""

    def __init__(self, graph: Graph, name: str, example: np.ndarray) -> None:
        self.graph, self.name, self.example = graph, name, example
        self.shape, self.ndim, self.dtype = example.shape, example.ndim, example.dtype

    def __array__(self, *arguments: object, **options: object) -> np.ndarray:
        raise TypeError("its values are needed in Python")

    def __bool__(self) -> bool:
        raise TypeError("it branches on its values")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if (ufunc, method) == (np.logaddexp, "reduce"):
            largest = self.max(**options, keepdims=True)
            return np.log(np.exp(self - largest).sum(**options)) + self.max(**options)
        if method != "__call__" or options or not (ufunc in _OPERATORS or ufunc in _COMPOSED):
            return NotImplemented
        if ufunc in _COMPOSED:
            result = _COMPOSED[ufunc](*inputs)
        else:
            examples = [_example(operand) for operand in inputs]
            example = ufunc(*examples)
            dtype = np.result_type(*examples) if example.dtype == bool else example.dtype
            result = self.graph.node(
                _OPERATORS[ufunc], [self.graph.typed(operand, dtype) for operand in inputs], example
            )
        if out is None:
            return result
        vars(out[0]).update(vars(result.astype(out[0].dtype)))
        return out[0]

    def __array_function__(self, function: Callable[..., Any], types: object, arguments: Any, options: Any) -> Any:
        own = _COMPOSED.get(function) or getattr(self, f"_{function.__name__}", None)
        return NotImplemented if own is None else own(*arguments, **options)

    def _where(self, condition: Any, *choices: Any) -> Symbol:
        example = np.where(_example(condition), *map(_example, choices))
        typed = [self.graph.typed(choice, example.dtype) for choice in choices]
        return self.graph.node("Where", [condition, *typed], example)

    def _concatenate(self, parts: Sequence[Any], axis: int = 0) -> Symbol:
        example = np.concatenate([_example(part) for part in parts], axis)
        return self.graph.node("Concat", [self.graph.typed(part, example.dtype) for part in parts], example, axis=axis)

    def _sort(self, rows: Any) -> Any:
        """By a network of comparisons, as the rows are short."""
        columns = [rows[:, at] for at in range(rows.shape[1])]
        for first, second in itertools.combinations(range(len(columns)), 2):
            pair = columns[first], columns[second]
            columns[first], columns[second] = np.minimum(*pair), np.maximum(*pair)
        return np.stack(columns, axis=1)

    def astype(self, dtype: Any, copy: bool = True) -> Symbol:
        if self.dtype == dtype:
            return Symbol(self.graph, self.name, self.example)
        return self.graph.node("Cast", [self], self.example.astype(dtype), to=_type_of(np.dtype(dtype)))

    def reshape(self, *shape: Any) -> Symbol:
        """Without a -1, the first axis is taken to be the rows'."""
        lengths = list(shape[0] if isinstance(shape[0], tuple) else shape)
        if tuple(lengths) == self.shape:
            return self
        lengths = lengths if -1 in lengths else [-1, *lengths[1:]]
        return self.graph.node("Reshape", [self, np.array(lengths, np.int64)], self.example.reshape(lengths))

    def transpose(self, *axes: int) -> Symbol:
        return self.graph.node("Transpose", [self], self.example.transpose(axes), perm=axes)

    def take(self, keys: Any, axis: int) -> Symbol:
        keys = np.asarray(keys, np.int64)
        return self.graph.node("Gather", [self, keys], self.example.take(keys, axis), axis=axis)

    def __iter__(self) -> Iterator[Symbol]:
        """For the parts that ``np.stack`` joined, and never for rows."""
        return (self[at] for at in range(self.shape[0]))

    def __getitem__(self, index: Any) -> Symbol:
        """Whole axes, and then one whole number, ``None``, list or slice. The rows are never sliced."""
        *before, last = index if isinstance(index, tuple) else (index,)
        axis = -1 if before == [Ellipsis] else len(before)
        if (isinstance(last, slice) and not axis) or not (axis < 0 or all(part == slice(None) for part in before)):
            raise TypeError(f"it takes the index {index}")
        if last is None:
            return self.graph.node("Unsqueeze", [self, np.array([axis], np.int64)], self.example[index])
        return self.take(range(self.shape[axis])[last] if isinstance(last, slice) else last, axis)

    def _reduced(self, name: str, axis: int, keepdims: bool) -> Symbol:
        example = getattr(self.example, name)(axis=axis, keepdims=keepdims)
        axes = np.array([axis % self.ndim], np.int64)
        return self.graph.node(f"Reduce{name.title()}", [self, axes], example, keepdims=int(keepdims))

    def sum(self, axis: int, keepdims: bool = False) -> Symbol:
        return self._reduced("sum", axis, keepdims)

    def mean(self, axis: int, keepdims: bool = False) -> Symbol:
        return self._reduced("mean", axis, keepdims)

    def max(self, axis: int, keepdims: bool = False) -> Symbol:
        return self._reduced("max", axis, keepdims)

    def min(self, axis: int, keepdims: bool = False) -> Symbol:
        return self._reduced("min", axis, keepdims)

    def cumsum(self, axis: int) -> Symbol:
        return self.graph.node("CumSum", [self, np.array(axis, np.int64)], self.example.cumsum(axis))

    def top(self, k: int) -> tuple[Symbol, Symbol]:
        """The largest values of each row, and their places."""
        values = self.graph.node("TopK", [self, np.array([k], np.int64)], self.example[:, :k])
        return values, Symbol(self.graph, f"{values.name}/second", np.zeros(values.shape, np.int64))

    def argmax(self, axis: int) -> Symbol:
        return self.graph.node("ArgMax", [self], self.example.argmax(axis), axis=axis % self.ndim, keepdims=0)

    # Those of data/symbolic.py and data/bags.py.

    def rows_of(self, table: np.ndarray) -> Symbol:
        return self.graph.node("Gather", [table, self], table.take(self.example, axis=0, mode="clip"), axis=0)

    def positions_in(self, known: np.ndarray) -> Symbol:
        """They need not rise, and may be text."""
        example = np.zeros(self.shape, np.int64)
        keys = numpy_helper.from_array(known.astype(self.dtype))
        values, default = (
            numpy_helper.from_array(np.asarray(places, np.int64)) for places in (range(len(known)), [-1])
        )
        tensors = {"keys_tensor": keys, "values_tensor": values, "default_tensor": default}
        return self.graph.node("LabelEncoder", [self], example, **tensors)

    def matches(self, pattern: str) -> Symbol:
        return self.graph.node("RegexFullMatch", [self], np.zeros(self.shape, bool), pattern=pattern)

    def without_trailing_spaces(self) -> Any:
        """ONNX cannot trim. So this appends a long run of spaces, and cuts where such a run first starts."""
        spaces = " " * 256
        longer = self.graph.node("StringConcat", [self, np.array(spaces, object)], self.example)
        pieces = self.graph.node("StringSplit", [longer], self.example[..., None], delimiter=spaces, maxsplit=1)
        return np.concatenate([pieces, self[..., None]], axis=-1)[..., 0]  # Without rows, there is no first piece.

    def ranks_among(self, edges: np.ndarray) -> Symbol:
        """A binary search, which takes no memory for each edge."""
        size = 2 ** edges.shape[1].bit_length()
        padded = np.pad(edges, ((0, 0), (1, size - 1 - edges.shape[1])), constant_values=np.nan).ravel()
        at: Any = np.arange(len(edges)) * size
        firsts = at
        for step in 2 ** np.arange(size.bit_length() - 2, -1, -1):
            tried = padded.take(at + step) if at is firsts else (at + step).rows_of(padded)
            at = at + (self >= tried).astype(np.int64) * step
        return at - firsts

    def scattered(self, weights: Symbol, width: int) -> Symbol:
        rows = self.graph.node("Shape", [self], self.shape[:1], end=1)
        zeros = np.zeros((self.shape[0], width), np.float32)
        empty = self.graph.node("ConstantOfShape", [np.concatenate([rows, np.array([width])])], zeros)
        return self.graph.node("ScatterElements", [empty, self, weights], zeros, axis=1, reduction="add")


def _example(value: Any) -> Any:
    return value.example if isinstance(value, Symbol) else value


def _type_of(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)
