"""What a ``TorchModel`` holds, and how that is copied and pickled. Networks, the trial and saving all read it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from sparktrain.data.encoding.preprocessing import Preprocess
from sparktrain.models.base import Model
from sparktrain.torch import calling, devices, losses, modules, wrappers
from sparktrain.torch.copying import cloning
from sparktrain.torch.copying.references import References

T = TypeVar("T")
M = TypeVar("M", bound="ModuleModel")
_FROZEN: WeakKeyDictionary[nn.Module, dict[torch.device, dict[str, torch.Tensor]]] = WeakKeyDictionary()


class Language(NamedTuple):
    """How a module's own loss is a language model's."""

    labels: str  # The input whose tokens it predicts.
    shift: int  # 1 if each place predicts the next one's token, and 0 if its own.
    vocabulary: int


class ModuleModel(Model):
    """A module, the code that may refer to it, and what a fit has found out about it."""

    is_users_code = True
    scoring_rows = 256

    def __init__(
        self,
        module: Any,
        *,
        loss: losses.Loss | Mapping[str | None, losses.Loss],
        task: Any,
        output: calling.Output,
        device: str,
        autocast: str | None,
        preprocess: Preprocess | None,
    ) -> None:
        self.module, self.loss, self.task, self.output = module, loss, task, output
        self.device, self.autocast, self.preprocess = device, autocast, preprocess
        self.shared_ids: list[list[str]] = []  # Groups of inputs that have one vocabulary.
        self.micro_batch_size: int | None = None
        self.attachments: list[wrappers.Attachment] = []
        self._copies: cloning.Copies | None = None  # None while the module is the user's own.

        # What the trial on two rows finds.
        self.readings: dict[str | None, list[str]] = {}  # For each output, what turns it into logits or values.
        self.hidden_matrices: list[str] = []
        self.id_inputs: list[Any] = []  # As in StoredTorchModel.
        self.pad_tokens: dict[str, int] = {}  # By input, where the module ignores another value than zero.
        self.sees_padding = False
        self.language: Language | None = None
        self.output_widths: dict[str, int] = {}  # By name, how many scores each element of an array of labels gets.
        self.splits_by_length = False  # A minibatch may run in parts, to save padding.
        self.last_layer: tuple[str, float] | None = None  # Its name if it trains, and the sum of its inputs' sizes.
        self.products = 0.0  # The multiplications for a row, or for a place in one.

        # The sparse embeddings. Once they are named here, the module holds only placeholders for them.
        self.row_tables: list[str] | None = None
        self.row_rate = 0.0  # Their automatic learning rate.
        self.first_rows: dict[str, np.ndarray] = {}  # Their values as the module came, which are never pickled.

        # What only loading sets.
        self.has_lost_its_loss = False  # It was loaded without the loss that it was trained with.
        self.ignores_masks = False  # The module takes masks, but was trained without them.

    @property
    def code(self) -> dict[str, Any]:
        """The user's code that may refer to the module, and so goes with each copy of it."""
        return {"loss": self.loss, "output": self.output, "attachments": self.attachments}

    @property
    def table_sizes(self) -> dict[str, int]:
        return {name: len(self.module.get_parameter(name)) for name in self.row_tables or ()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the parameters in the flat vector, in its order."""
        trained = modules.trained_parameters(self.module)
        return {name: tuple(own.shape) for name, own in trained.items() if name not in (self.row_tables or ())}

    @cached_property
    def buffer_names(self) -> list[str]:
        return list(modules.saved_buffers(self.module))

    def names_by_id(self) -> dict[int, str]:
        """Each parameter's name, by its id and by that of the user's own parameter of which it is a copy."""
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        return names | {id(part): names[id(own)] for part, own in self._copies or () if id(own) in names}

    def frozen_on(self, device: torch.device) -> dict[str, torch.Tensor]:
        """The frozen parameters on that device. They go there once, and all rounds and replicas share them."""
        copies = _FROZEN.setdefault(self.module, {})
        if device not in copies:
            frozen = modules.frozen_parameters(self.module)
            copies[device] = {name: weights.detach().to(device) for name, weights in frozen.items()}
        return copies[device]

    def leave_other_gpus(self, gpu: int | None) -> None:
        own, copies = devices.choose_device(self.device, gpu), _FROZEN.get(self.module, {})
        for device in [device for device in copies if device.type == "cuda" and device != own]:
            del copies[device]
        devices.release_others(own)

    def warn_if_loss_is_lost(self) -> None:
        if self.has_lost_its_loss:
            message = (
                "The loss is the task's default, and not training's. Load with module=TorchModel(module, loss=...)."
            )
            warnings.warn(message, stacklevel=2)

    def adopt(self, objects: T) -> T:
        adopted = cloning.redirected(objects, self._copies or [])
        if cloning.refers_to_another(adopted, self.module):
            warnings.warn(
                f"A hook or listener refers to a {type(self.module).__name__} other than the one that trains. "
                "To reach that one, use model.module in a hook, and context.model.module in a listener.",
                stacklevel=5,
            )
        return adopted

    def _with_clone(self: M, module: nn.Module, replacement: cloning.Replacement) -> M:
        """This model with a copy of ``module``, and with its code pointed at that copy."""
        code = {**self.code, "attachments": [*self.attachments, *wrappers.attachments(module)]}
        model, clone = copy.copy(self), cloning.clone(module, replacement, code)
        vars(model).update(clone.code, module=clone.module, _copies=clone.copies)
        vars(model).pop("buffer_names", None)
        if self._copies is not None:  # Hooks still refer to the user's own module, two copies back.
            newer = {id(old): new for old, new in clone.copies}
            model._copies = [(original, newer[id(old)]) for original, old in self._copies if id(old) in newer]
        return model

    def __copy__(self: M) -> M:
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        return model

    def __deepcopy__(self: M, memo: object) -> M:
        if not isinstance(self.module, nn.Module):
            return copy.copy(self)
        return self._with_clone(self.module, lambda _, tensor: tensor.clone())

    def __getstate__(self) -> dict[str, object]:
        """Pickle a copy of the module and its code.

        The user's own module may not pickle, and an importable loss would go by name and lose its link to the module.
        """
        if self._copies is not None:
            cloning.require_no_nonlocal(self._copies)
            return {**vars(self), "_copies": [], "first_rows": {}}
        if isinstance(self.module, nn.Module):
            return {**self._with_clone(self.module, lambda _, tensor: tensor).__getstate__(), "_copies": None}
        used = nn.ModuleList(References(self.module).of_type(nn.Module))
        clone = cloning.clone(used, lambda _, tensor: tensor, {**self.code, "module": self.module})
        return {**vars(self), **clone.code}
