"""Values that show whether training has changed a part of a module that no round carries."""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Iterable
from types import FunctionType

import torch
from torch import nn

from sparktrain.torch import modules
from sparktrain.torch.copying.references import is_code
from sparktrain.torch.tables import Table

_GLANCE = 16


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, skipped: Iterable[torch.Tensor]) -> None:
        super().__init__(file)
        self._skipped, self._functions = set(map(id, skipped)), set[int]()

    def persistent_id(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            if id(value) in self._skipped:
                return value.requires_grad, len(value._backward_hooks or ())
            return zlib.crc32(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        if type(value) is FunctionType and id(value) not in self._functions:
            self._functions.add(id(value))
            return id(value), [cell.cell_contents for cell in value.__closure__ or ()]
        return id(value) if is_code(value) else None


def of_objects(objects: object, skipped: Iterable[torch.Tensor]) -> bytes | None:
    """All that they hold, however deep, but for the skipped tensors' values. ``None`` if some of it cannot be read."""
    try:
        _Pickler(file := io.BytesIO(), skipped).dump(objects)
    except Exception:
        return None
    return file.getvalue()


def of_frozen(module: nn.Module) -> dict[str, bytes]:
    """Each frozen parameter's first values. An embedding with ``max_norm`` is left out, as it rescales its own rows."""
    rescaled = {id(layer.weight) for layer in module.modules() if isinstance(layer, Table) and layer.max_norm}
    return {
        name: torch.atleast_1d(own[(0,) * (own.dim() - 1)])[:_GLANCE].float().cpu().numpy().tobytes()
        for name, own in modules.frozen_parameters(module).items()
        if id(own) not in rescaled and own.numel() and own.is_floating_point() and own.layout == torch.strided
    }
