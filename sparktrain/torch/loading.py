"""A ``TorchModel`` from its stored form. Its tensors are data; its code is a pickle, read only with trust."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn

from sparktrain import checks, unpickling
from sparktrain.errors import Message, option
from sparktrain.models.signature import Signature
from sparktrain.models.stored import StoredTorchModel
from sparktrain.torch import modules, tables
from sparktrain.torch.base import Language
from sparktrain.torch.copying import cloning
from sparktrain.torch.model import TorchModel


def restore(
    kind: type[TorchModel], stored: StoredTorchModel, signature: Signature, module: Any, *, trust: bool
) -> TorchModel:
    """Rebuild the model around ``module``, or with ``trust`` around the pickled one.

    ``module`` is a module, a function that builds one, or a ``TorchModel`` that also brings the loss and output.
    """
    given = module if isinstance(module, TorchModel) else None
    code: dict[str, Any] = (
        {"loss": None, "output": None} if given is None else {**given.code, "preprocess": given.preprocess}
    )
    if module is None:
        if not trust or stored.pickled is None:
            cause = f"This model's module is code. Pass a new one, as module={stored.class_name}(...)."
            remedy = " Or, if you trust the file to run code, pass ", option("trust", True), "."
            raise ValueError(cause if stored.pickled is None else Message(cause, *remedy))
        skeleton, code = unpickling.loads(stored.pickled.tobytes())
        module, code, _ = cloning.clone(
            skeleton, lambda _, tensor: torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor, code
        )
    if "output" in stored.own_code and code["output"] is None:
        remedy = "Pass module=TorchModel(module, output=...) or ", option("trust", True), "."
        raise ValueError(Message("This model's output= was a function. ", *remedy))
    if "preprocess" in stored.own_code and code.get("preprocess") is None:
        remedy = f"Pass module={kind.__name__}(..., preprocess=...) or ", option("trust", True), "."
        raise ValueError(Message("This model was trained with a preprocess function. ", *remedy))
    if "preprocess" not in stored.own_code and code.get("preprocess") is not None:
        raise ValueError("This model was trained without a preprocess function. Load it without one.")
    model = kind.restored(
        module if given is None else given.module,
        preprocess=code.get("preprocess"),
        loss=code["loss"],
        task=stored.task if isinstance(stored.task, str) else dict(stored.task),
        output=code["output"] if "output" in stored.own_code else stored.output,
        device="auto" if given is None else given.device,
        autocast=stored.autocast,
    )
    model.readings = dict(stored.readings)
    model.has_lost_its_loss |= "loss" in stored.own_code and model.loss is None
    model.attachments = code.get("attachments", [])
    model.ignores_masks = bool(stored.ignores_masks)
    model = model.with_own_module(signature)
    model.row_tables, model.id_inputs = list(stored.row_tables), list(stored.id_inputs)
    model.shared_ids = list(stored.shared_ids or ())
    model.row_rate, model.scoring_rows = stored.row_rate, stored.scoring_rows
    model.pad_tokens, model.sees_padding = dict(stored.pad_tokens), stored.sees_padding
    model.micro_batch_size = (given and given.micro_batch_size) or stored.micro_batch_size
    model.language = Language(*stored.language) if stored.language else None
    tables.take_out(model.module, {name: shape[0] for name, shape in stored.trained if name in stored.row_tables})
    _fill(stored, model.module)
    if cloning.refers_to_another(model.code, model.module):
        warnings.warn(
            f"The loss or output refers to a {type(model.module).__name__} other than the one that gets the saved "
            "weights. Load with module=TorchModel(module, ...), and the very module that they refer to.",
            stacklevel=4,
        )
    return model


def _fill(stored: StoredTorchModel, module: nn.Module) -> None:
    """Give the module the saved frozen values, once its tensors prove to be the saved ones."""
    frozen = dict(stored.frozen)
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ValueError("The module has lazy layers, whose shapes are not known yet. Run it on one minibatch first.")
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen and parameter.is_floating_point())
    found = modules.named_shapes(modules.trained_parameters(module))
    found += modules.named_shapes(modules.saved_buffers(module))
    found += [[name, weights.numel()] for name, weights in modules.frozen_parameters(module).items()]
    saved = [*stored.trained, *stored.buffers, *([name, values.size] for name, values in stored.frozen)]
    if found != saved:
        lacking = [tuple(entry) for entry in saved if entry not in found]
        extra = [tuple(entry) for entry in found if entry not in saved]
        raise ValueError(
            f"The module is not the saved {stored.class_name}: it lacks the tensors [{checks.listing(lacking, 3)}] and "
            f"has [{checks.listing(extra, 3)}], or has them in another order. Build it as it was built for training."
        )
    for name, parameter in modules.frozen_parameters(module).items():
        parameter.copy_(torch.tensor(frozen[name]).view(parameter.shape))
