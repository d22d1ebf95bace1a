"""The half of a torch network that holds its weights. ``network`` has the half that computes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import chain, pairwise, starmap
from types import MappingProxyType
from typing import TypeVar

import numpy as np
import torch

from sparktrain.errors import DataError
from sparktrain.models.base import Network, Values, named_views
from sparktrain.optim.base import Optimizer, Updater
from sparktrain.optim.matrices import Matrices
from sparktrain.torch import modules, tables
from sparktrain.torch.base import ModuleModel
from sparktrain.torch.copying import cloning
from sparktrain.torch.devices import make_current, to_array, to_tensor
from sparktrain.torch.networks import fingerprints
from sparktrain.torch.optim.rule import RuleUpdater, TorchRule
from sparktrain.torch.optim.updater import TorchGradient, TorchUpdater

T = TypeVar("T")


class FlatNetwork(Network):
    """Holds ``module``, a copy whose trained parameters are views of one flat tensor, and whose frozen ones are shared.

    ``flat_parameters`` and ``named_parameters`` are NumPy views on the CPU, and tensors on a GPU.
    """

    def __init__(self, model: ModuleModel, device: torch.device) -> None:
        self._model, self.device = model, device
        make_current(device)
        trained = modules.trained_parameters(model.module)
        self._tables = {
            name: trained[name].detach()[:1].to(device).expand_as(trained[name]) for name in model.row_tables or ()
        }
        shapes = model.shapes
        self._tensor = torch.empty(sum(map(math.prod, shapes.values())), dtype=torch.float32, device=device)
        self._views = named_views(self._tensor, shapes)
        self._flat = self._tensor.numpy() if device.type == "cpu" else self._tensor  # type: ignore[assignment]
        self.named_parameters = MappingProxyType(named_views(self._flat, shapes))
        self.hidden_matrices = Matrices.named(model.hidden_matrices, shapes)

        placed = {**model.frozen_on(device), **self._views, **self._tables}
        self.module, self._code, self._copies = cloning.clone(
            model.module,
            lambda name, tensor: placed[name] if name in placed else tensor.to(device, copy=True),
            model.code,
        )
        self._trained = modules.trained_parameters(self.module)
        self._frozen: dict[str, bytes] = {}  # As they were before the first step.
        edges = np.cumsum([0, *(view.numel() for view in self._views.values())]).tolist()
        self._spans = dict(zip(shapes, starmap(slice, pairwise(edges)), strict=True))

    def start_round(self, random: np.random.Generator) -> None:
        super().start_round(random)
        self._frozen = self._frozen or fingerprints.of_frozen(self.module)

    def initialize(self, random: np.random.Generator) -> None:
        for name, view in self._views.items():
            view.copy_(self._model.module.get_parameter(name).detach())

    def first_tables(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        """The rows that the module came with. One that was saved or has grown starts from noise, as torch's do."""
        given, shapes = self._model.first_rows, {name: table.shape for name, table in self._tables.items()}
        return {
            name: given[name]
            if name in given and given[name].shape == shape
            else random.standard_normal(shape, np.float32)
            for name, shape in shapes.items()
        }

    def attach(self, tables: Mapping[str, np.ndarray]) -> None:
        named = {**self.named_parameters, **tables}
        self.named_parameters = MappingProxyType({name: named[name] for name in self._trained})
        for name, values in tables.items():
            self._trained[name].data = self._tables[name] = to_tensor(values, self.device)

    def rows_changed(self, name: str, keys: np.ndarray) -> None:
        if self.device.type != "cpu":
            self._tables[name][to_tensor(keys, self.device)] = to_tensor(self.named_parameters[name][keys], self.device)

    def load(self, values: Values) -> None:
        super().load(values)
        for buffers, flat in zip(self._buffers(), (values.buffers, values.counters), strict=True):
            parts = to_tensor(flat, self.device).split([buffer.numel() for buffer in buffers])
            for buffer, part in zip(buffers, parts, strict=False):
                buffer.copy_(part.view_as(buffer))

    def export(self) -> Values:
        self._retie()
        self._require_frozen()
        floats, counters = ([buffer.detach().cpu().numpy().ravel() for buffer in kind] for kind in self._buffers())
        return Values(
            to_array(self._tensor),
            np.concatenate([np.zeros(0, np.float32), *floats], dtype=np.float32),
            np.concatenate([np.zeros(0, np.int64), *counters], dtype=np.int64),
        )

    def private_state(self) -> object:
        saved = [*self.module.parameters(), *chain(*self._buffers())]
        return None if self._tables else fingerprints.of_objects((self.module, self._code), saved)

    def _require_frozen(self) -> None:
        for name, values in fingerprints.of_frozen(self.module).items() if self._frozen else ():
            if values != self._frozen.get(name, values):
                raise DataError(
                    f"Training changed the frozen parameter {name}, but frozen parameters are shared and never "
                    "averaged. Hold what the module updates itself, such as a moving average, with register_buffer."
                )

    def own_copy(self, objects: T) -> T:
        return cloning.redirected(objects, self._copies)

    def updater(self, optimizer: Optimizer, state: np.ndarray | None) -> Updater:
        if state is None:
            own = to_tensor(optimizer.initial_state(np.empty(len(self._tensor), np.float32)), self.device)
        else:
            own = to_tensor(state.copy() if self.device.type == "cpu" else state, self.device)
        if isinstance(optimizer, TorchRule):
            return RuleUpdater(optimizer, self._trained, self._spans, own, is_first=state is None or not len(state))
        return TorchUpdater(optimizer, self._tensor, own, self._spans, self.hidden_matrices)

    def _clear_gradients(self) -> None:
        for parameter in self._trained.values():
            parameter.grad = None

    def _gather_gradients(self) -> TorchGradient:
        """Collect the gradients that ``backward`` left on the parameters. The tables' go to ``row_gradients``."""
        self._retie()
        reached = [name for name in self._tables if self._trained[name].grad is not None]
        self.row_gradients = {name: tables.gradient_of(self._trained[name]) for name in reached}
        gradient, places = {}, set[int]()
        for name in self._spans:
            if (own := self._trained[name].grad) is not None:
                if own.is_sparse or not own.is_contiguous():
                    own = self._trained[name].grad = own.to_dense().contiguous()
                if own.data_ptr() in places:  # Two views that are added up get one gradient, which a step would reuse.
                    own = self._trained[name].grad = own.clone()
                places.add(own.data_ptr())
                gradient[name] = own.view(-1)
        return gradient

    def _assign(self, values: np.ndarray | torch.Tensor) -> None:
        self._retie()
        self._tensor.copy_(to_tensor(values, self.device))

    def _buffers(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The float buffers, and the others. They are looked up anew, since a module may assign to them."""
        buffers = [self.module.get_buffer(name) for name in self._model.buffer_names]
        floats = [buffer for buffer in buffers if buffer.is_floating_point()]
        return floats, [buffer for buffer in buffers if not buffer.is_floating_point()]

    def _retie(self) -> None:
        """Move back into the flat tensor any parameter whose ``data`` was assigned to, as hooks and cuDNN do."""
        for name, view in (self._views | self._tables).items():
            if (parameter := self._trained[name]).data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.detach())
