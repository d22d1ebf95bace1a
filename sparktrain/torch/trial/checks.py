"""Mismatches between a module and the rows, each with what to do about it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sparktrain.data.dataset import Matrix, MultiDataSet
from sparktrain.errors import DataError
from sparktrain.models.signature import Signature
from sparktrain.torch import modules, tables
from sparktrain.torch.devices import CPU, to_tensor

_CASTS = ("to", "long", "int", "short", "type", "type_as", "as_tensor")


class NoIndicesFromNormalized(TorchFunctionMode):
    """Refuses a module that turns normalized values into whole numbers, as it does to look up ids in an embedding."""

    def __init__(self, signature: Signature, features: Matrix | MultiDataSet) -> None:
        super().__init__()
        named = features.features if isinstance(features, MultiDataSet) else {"features": features}
        fields = [field.name for field in signature.fields if field.is_auto_normalized]
        self._inputs = {name: to_tensor(named[name], CPU) for name in fields}

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") in _CASTS and args and _is_truncation(args[0], result):
            for name in (name for name, values in self._inputs.items() if torch.isin(args[0], values).all()):
                raise DataError(
                    f"The module reads its input {name!r} as whole numbers, as an Embedding does, but those columns "
                    'are normalized. Pass normalize="none" to keep all columns as they are, or give each column of '
                    'ids an input of its own: features={"user": "user_id", "others": ["age", "income"]}.'
                )
        return result


def _is_truncation(given: object, result: object) -> bool:
    if not (isinstance(given, torch.Tensor) and given.is_floating_point() and isinstance(result, torch.Tensor)):
        return False
    return result.dtype in (torch.int64, torch.int32, torch.int16) and bool((given != result).any())


def report_strays(strays: list[torch.Tensor], module: nn.Module) -> None:
    """Refuse or warn of parameters that the loss reaches, and that are not the module's.

    Those with the shapes of the module's own are taken for another instance of it, and others for a teacher's.
    """
    if not strays:
        return
    message = (
        f"The loss depends on a parameter of the shape {tuple(strays[0].shape)} that is not in the module that "
        "trains, so that part of it has no effect. Pass TorchModel the very module that the loss refers to, and not a "
        "function that builds another, and compute from its parameters inside the loss. "
        "If the parameter is meant to stay as it is, call requires_grad_(False) on it."
    )
    if {stray.shape for stray in strays} <= set(modules.trained_shapes(module)):
        raise DataError(message)
    warnings.warn(message, stacklevel=7)


def require_width(name: str, head: Signature, outputs: np.ndarray) -> None:
    allowed = {head.outputs, head.classes or head.outputs}
    if head.outputs and (outputs.ndim != 2 or outputs.shape[1] not in allowed):
        wanted = f"{head.classes} classes" if head.classes else f"{head.outputs} targets"
        raise DataError(
            f"The module's output {name + ' ' if name else ''}has the shape {outputs.shape[1:]} for each row, but the "
            f"training rows have {wanted}. Give it one value for each, or check task= and the label column."
        )


@contextmanager
def explained(features: Matrix | MultiDataSet, signature: Signature) -> Iterator[None]:
    """Turn an error of the user's code into one that shows the inputs, and how to pass them otherwise."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        arrays = features.features if isinstance(features, MultiDataSet) else {"features": features}
        given = ", ".join(f"{name} of {array.dtype} {array.shape}" for name, array in arrays.items())
        hint = " To keep a column's shape and type, pass features= a dict."
        if isinstance(features, MultiDataSet):
            hint = " With named labels, one loss function gets dicts, and a dict of loss functions gets tensors."
        for name, ids in list(zip(tables.vocabulary_sizes(signature), signature.ids, strict=True))[:1]:
            hint = f" The input {name!r} arrives as indices of ids. Tokenize any text first. To have it encoded "
            hint += f"as a matrix, pass features={{{name!r}: [{ids.column!r}]}}"
            hint += f", hash_features=[{ids.column!r}]." if arrays[name].ndim > 1 else "."
        raise DataError(
            f"The module or its loss failed on two training rows, given {given}: {str(error).rstrip('.')}.{hint}"
        ) from error
