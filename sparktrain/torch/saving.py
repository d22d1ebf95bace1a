"""A ``TorchModel`` in the form that a saved model holds. ``loading`` reads it back."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import numpy as np

from sparktrain.models.stored import StoredTorchModel
from sparktrain.torch import modules, wrappers
from sparktrain.torch.base import ModuleModel
from sparktrain.torch.copying import cloning


def store(model: ModuleModel) -> StoredTorchModel:
    is_code = {
        "loss": model.loss is not None or model.has_lost_its_loss,
        "output": callable(model.output),
        "preprocess": model.preprocess is not None,
    }
    frozen = modules.frozen_parameters(model.module)
    return StoredTorchModel(
        class_name=type(model.module).__name__,
        task=list(model.task.items()) if isinstance(model.task, Mapping) else model.task,
        output=None if callable(model.output) else model.output,
        autocast=model.autocast,
        readings=list(model.readings.items()),
        own_code=[name for name in is_code if is_code[name]],
        trained=modules.named_shapes(modules.trained_parameters(model.module)),
        buffers=modules.named_shapes(modules.saved_buffers(model.module)),
        frozen=[(name, weights.detach().numpy().ravel()) for name, weights in frozen.items()],
        pickled=_pickled_without_state(model),
        ignores_masks=model.ignores_masks or None,
        row_tables=model.row_tables or (),
        row_rate=model.row_rate,
        id_inputs=model.id_inputs,
        shared_ids=model.shared_ids or None,
        pad_tokens=list(model.pad_tokens.items()),
        sees_padding=model.sees_padding,
        scoring_rows=model.scoring_rows,
        micro_batch_size=model.micro_batch_size,
        language=model.language,
    )


def _pickled_without_state(model: ModuleModel) -> np.ndarray | None:
    """Pickle the module and its code, with the tensors of its state dict on the meta device.

    Any ``torch.compile`` settings are left out, because they suit one version of torch only.
    """
    import cloudpickle  # Executors need not have it.

    hooks = [attachment for attachment in model.attachments if attachment.kind != wrappers.COMPILE]
    code = {**model.code, "attachments": hooks, "preprocess": model.preprocess}
    saved = model.module.state_dict().keys()
    skeleton = cloning.clone(model.module, lambda name, tensor: tensor.to("meta") if name in saved else tensor, code)
    try:
        cloning.require_no_nonlocal(skeleton.copies)
        return np.frombuffer(cloudpickle.dumps((skeleton.module, skeleton.code)), np.uint8)
    except Exception as error:
        warnings.warn(f"The module does not pickle ({error}), so loading it will need module=.", stacklevel=3)
        return None
