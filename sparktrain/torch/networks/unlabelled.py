"""The network of a module that returns its own loss, such as a language model, an autoencoder or two towers."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from sparktrain.data.dataset import Matrix, MultiDataSet, Rows
from sparktrain.errors import DataError
from sparktrain.models.base import Outputs
from sparktrain.torch import calling, losses
from sparktrain.torch.base import Language
from sparktrain.torch.calling import ByHead
from sparktrain.torch.devices import to_tensor
from sparktrain.torch.networks.network import TorchNetwork, inputs_of
from sparktrain.torch.networks.padding import USE_THE_MASK

LOSS = "loss"  # Its key among the outputs. What the option ``output`` picks is under ``None``.
_MOST_LOGITS = {"cpu": 2**25, "cuda": 2**29}  # Of a language model, in one call.


class UnlabelledNetwork(TorchNetwork):
    """``score`` gives a language model's total loss and tokens in the place of outputs."""

    def call(self, features: Matrix | MultiDataSet) -> Any:
        return super().call(self._with_labels(features))

    def _with_labels(self, features: Matrix | MultiDataSet) -> Matrix | MultiDataSet:
        """Give one of Hugging Face's causal language models its own tokens as labels, unless the rows have some."""
        inputs = features.features if isinstance(features, MultiDataSet) else {}
        if "labels" in inputs or "input_ids" not in inputs or not _is_causal(self.module):
            return features
        labels = to_tensor(inputs["input_ids"], self.device).long()
        for mask in (features.features_masks.get("input_ids"), inputs.get("attention_mask")):
            labels = labels if mask is None else labels.where(to_tensor(mask, self.device).bool(), losses.IGNORED)
        return replace(features, features={**inputs, "labels": labels})

    def selected(self, returned: Any, rows: int) -> ByHead:
        outputs = {} if self._output is None else super().selected(returned, rows)
        return {**outputs, LOSS: _loss_in(returned, rows)}

    def require_separable(self, is_training: bool) -> None:
        picked = "" if self._output is None else " or what output picks"
        raise DataError(f"The rows differ in length, and padding changes the module's own loss{picked}. {USE_THE_MASK}")

    def readings(self, rows: Rows) -> dict[str | None, list[str]]:
        return {}

    def _scores(self, outputs: ByHead) -> ByHead:
        return super()._scores({None: outputs[None]})

    def most_rows(self, rows: Rows) -> int | None:
        """A language model has a logit for each word of its vocabulary at each place."""
        if (language := self._model.language) is None or self._model.micro_batch_size:
            return super().most_rows(rows)
        logits = language.vocabulary * self.targets(rows, language._replace(shift=0)).shape[1]
        return max(_MOST_LOGITS[self.device.type] // logits, 1)

    def mean_loss(self, outputs: ByHead, rows: Rows, whole: Rows | None = None) -> torch.Tensor:
        weights = None if rows.weights is None else to_tensor(rows.weights, self.device)
        loss = losses.mean_loss(outputs[LOSS].float(), weights)
        if self._model.language is None:
            return loss if whole is None else loss * (len(rows) / len(whole))
        return losses.share_of(loss, self._tokens(rows), self._tokens(whole or rows))

    def score(self, rows: Rows) -> tuple[Outputs, float]:
        """Only a language model's loss is known to be the same in parts."""
        with torch.no_grad():
            if self._model.language is None:
                return np.zeros((0, 2)), float(self.mean_loss(self.outputs(inputs_of(rows)), rows)) * len(rows)
            parts = self.parts(rows)
            loss = float(sum(self.mean_loss(self.outputs(inputs_of(part)), part, rows) for part in parts))
        tokens = int(self._tokens(rows))
        return np.array([[loss * tokens, tokens]]), loss * len(rows)

    def _tokens(self, rows: Rows) -> torch.Tensor:
        assert self._model.language
        return (self.targets(rows, self._model.language) != losses.IGNORED).sum()

    def targets(self, rows: Any, language: Language) -> torch.Tensor:
        """The token that each place predicts."""
        rows = self._with_labels(self._padded(rows))
        tokens, mask = to_tensor(rows.features[language.labels], self.device).long(), rows.features_masks
        if language.labels in mask:
            tokens = tokens.where(to_tensor(mask[language.labels], self.device), losses.IGNORED)
        return tokens[:, language.shift :]

    def language(self, sample: Rows) -> Language | None:
        """Find the input whose tokens the module predicts, if its loss is just their mean cross-entropy."""
        if not isinstance(sample, MultiDataSet):
            return None
        returned, found = self.call(self._padded(sample)), dict[Language, float]()
        loss, inputs = _loss_in(returned, len(sample)), self._with_labels(sample).features
        tensors = [leaf for leaf in tree_leaves(returned) if isinstance(leaf, torch.Tensor) and leaf.dim() == 3]
        names = sorted(inputs, key=lambda name: name != "labels")  # In these rows, they may equal another input.
        for name, logits, shift in ((name, logits, shift) for name in names for logits in tensors for shift in (1, 0)):
            tokens = to_tensor(inputs[name], self.device)
            if tokens.is_floating_point() or tokens.dim() != 2 or tokens.max() >= logits.shape[2] or loss.dim():
                continue
            targets = self.targets(sample, language := Language(name, shift, logits.shape[2]))
            if logits.shape[1] > tokens.shape[1]:  # A trained prompt goes before the tokens.
                logits = logits[:, -targets.shape[1] - 1 :]
            if logits.shape[1] >= targets.shape[1] and targets[targets != losses.IGNORED].ge(0).all():
                own = F.cross_entropy(logits[:, : targets.shape[1]].flatten(0, 1).float(), targets.flatten())
                found[language] = float((own / loss - 1).abs().nan_to_num(1))
        return min((own for own in found if found[own] < 1e-5), key=found.__getitem__, default=None)


def _is_causal(module: nn.Module) -> bool:
    if not getattr(module, "can_generate", bool)() or "labels" not in inspect.signature(module.forward).parameters:
        return False
    return not getattr(module.config, "is_encoder_decoder", False)


def _loss_in(returned: Any, rows: int) -> torch.Tensor:
    """The one number, or the one for each row, that the module returned alone, under ``loss`` or in a tuple."""
    loss = returned.get(LOSS) if isinstance(returned, Mapping) else getattr(returned, LOSS, returned)
    if isinstance(loss, tuple | list):
        numbers = [part for part in loss if isinstance(part, torch.Tensor) and not part.dim()]
        loss = numbers[0] if len(numbers) == 1 else None
    if isinstance(loss, torch.Tensor) and loss.is_floating_point() and loss.shape in ((), (rows,)):
        return loss
    raise DataError(
        f"With label=None the module must return its loss, but it returns {calling.described(returned)}. Return one "
        'number, or one for each row, alone or under the key "loss". A model of Hugging Face\'s that is not a causal '
        "language model needs an input named labels for that."
    )
