"""The half of a torch network that computes. ``flat`` has the half that holds its weights."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from sparktrain.data.dataset import Matrix, MultiDataSet, Rows
from sparktrain.data.shards.shard import Shard
from sparktrain.errors import DataError
from sparktrain.models.base import Outputs
from sparktrain.models.signature import Signature
from sparktrain.torch import calling, losses, modules, tables
from sparktrain.torch.base import ModuleModel
from sparktrain.torch.calling import ByHead, for_head
from sparktrain.torch.devices import CPU, RandomStream, StagedRows, make_current, to_tensor, to_tensors
from sparktrain.torch.export import onnx
from sparktrain.torch.networks import micro_batches, padding
from sparktrain.torch.networks.flat import FlatNetwork
from sparktrain.torch.optim.updater import TorchGradient
from sparktrain.torch.trial import readings

_ID_DROPOUT = 0.01
_PLACES_IN_A_CALL, _PRODUCTS_IN_A_CALL = 64, 5e7  # Its cost in passes over the weights, and in Python.


class TorchNetwork(FlatNetwork):
    """Runs the module and its loss, for training, scoring and export."""

    def __init__(self, model: ModuleModel, signature: Signature, device: torch.device) -> None:
        super().__init__(model, device)
        self._heads = None if signature.heads is None else list(signature.heads)
        self._head_keys: list[str | None] = [None] if self._heads is None else [*self._heads]
        self._id_inputs = list(tables.vocabulary_sizes(signature))
        self._loss, self._output = _moved(self._code["loss"], device), self._code["output"]
        self._unattached = list(self._code["attachments"])
        self._call = calling.caller(self.module, device, ignores_masks=model.ignores_masks)
        self._is_training: bool | None = None
        self._kept_in_eval = modules.frozen_in_eval(self.module)
        self._are_parts_checked = False
        self._seed_streams(0)

    def start_round(self, random: np.random.Generator) -> None:
        super().start_round(random)
        self._seed_streams(int(random.integers(2**63)))
        self._are_parts_checked = False
        while self._unattached:
            self._unattached.pop(0).attach()

    def private_state(self) -> object:
        self._set_mode(is_training=False)  # A module may note its mode in attributes of its own.
        return super().private_state()

    def _seed_streams(self, seed: int) -> None:
        """Seed a stream for the device, and one for the CPU, on which transformers draw to skip layers."""
        self._streams = [RandomStream(device, seed) for device in dict.fromkeys([self.device, CPU])]

    def stage(self, shard: Shard) -> Shard | StagedRows:
        size = shard.dense_bytes
        if self.device.type != "cuda" or size is None or size > torch.cuda.mem_get_info(self.device)[0] / 2:
            return shard
        return StagedRows(shard, self.device)

    def forward(self, features: Matrix | MultiDataSet) -> Outputs:
        with torch.no_grad():
            return self._for_numpy(self.outputs(features))

    def traced(self, features: Any) -> Outputs:
        def scores(given: Matrix | MultiDataSet) -> ByHead:
            return self._scores(calling.select(self._call(self._padded(given)), self._output, self._heads))

        self.module.eval()
        self._is_training = False
        outputs = onnx.traced(self.module, scores, features)
        return outputs[None] if self._heads is None else outputs

    def score(self, rows: Rows) -> tuple[Outputs, float]:
        self._model.warn_if_loss_is_lost()
        with torch.no_grad():
            outputs = self.outputs(inputs_of(rows))
            is_summed = getattr(self._loss, "reduction", None) == "sum"
            return self._for_numpy(outputs), float(self.mean_loss(outputs, rows)) * (1 if is_summed else len(rows))

    def ignored_label(self, head: str) -> int:
        return getattr(for_head(self._loss, head), "ignore_index", losses.IGNORED)

    def readings(self, rows: Rows) -> dict[str | None, list[str]]:
        """How each output is to be read, as those rows show."""
        shapes = dict(zip(self._head_keys, (labels.shape for labels in labels_of(rows).values()), strict=True))
        run = partial(self.outputs, inputs_of(rows))
        return readings.readings(self.module, run, self._loss, self._model.task, shapes)

    def loss_and_gradient(self, minibatch: Rows) -> tuple[torch.Tensor, TorchGradient]:
        self._clear_gradients()
        if self._id_inputs and isinstance(minibatch, MultiDataSet):
            minibatch = replace(minibatch, features=minibatch.features | self._with_unknown(minibatch.features))
        if not self._are_parts_checked:  # Two rows and the first weights may not show that rows affect each other.
            self.require_same_in_parts(minibatch)
            self._are_parts_checked = True
        total = None
        with torch.enable_grad():
            for part in self.parts(minibatch):
                with ExitStack() as streams:
                    for stream in self._streams:
                        streams.enter_context(stream.as_default())
                    whole = None if part is minibatch else minibatch
                    loss = self.mean_loss(self.outputs(inputs_of(part), is_training=True), part, whole)
                loss.backward()
                total = loss.detach() if total is None else total + loss.detach()
        assert total is not None
        return total, self._gather_gradients()

    def parts(self, rows: Rows) -> Iterator[Rows]:
        """The micro-batches. On a CPU, padding costs as much as values do, and a further call costs little."""
        saves_padding = self._model.splits_by_length and self.device == CPU
        call_cost = (
            _PLACES_IN_A_CALL + _PRODUCTS_IN_A_CALL / max(self._model.products, 1) if saves_padding else math.inf
        )
        return micro_batches.split(rows, self.most_rows(rows), call_cost)

    def require_same_in_parts(self, rows: Rows) -> None:
        """Refuse micro-batches for a loss that they change, as parts of two sizes show. A random loss shows nothing."""
        if not (size := self._model.micro_batch_size) or self._model.language or self._model.splits_by_length:
            return

        @torch.no_grad()
        def in_parts(most: int) -> float:
            parts = micro_batches.split(rows, most)
            return float(sum(self.mean_loss(self.outputs(inputs_of(part)), part, rows) for part in parts))

        size = max(min(size, len(rows)), 2)
        large, small = in_parts(size), in_parts(size // 2)
        rounding = 5e-2 if self._model.autocast else 1e-4 if self.device == CPU else 2e-3
        if abs(large - small) > rounding * abs(large) + 1e-6 and math.isclose(in_parts(size), large, rel_tol=1e-6):
            raise DataError(
                f"micro_batch_size would change the loss: it is {large:.5g} in parts of {size} rows, and {small:.5g} "
                f"in parts of {size // 2}. It needs a plain mean over rows that do not affect each other. Pass any "
                "class weights as class_weight, or leave micro_batch_size out and lower batch_size."
            )

    def most_rows(self, rows: Rows) -> int | None:
        """How many of those rows may run at once."""
        return self._model.micro_batch_size

    def _with_unknown(self, inputs: Mapping[str, Matrix]) -> dict[str, torch.Tensor]:
        """The inputs of ids with a few set to 0, so that the unknown row is trained also where no id is rare."""
        are_kept = {name: self.random.random(tuple(inputs[name].shape)) >= _ID_DROPOUT for name in self._id_inputs}
        return {
            name: to_tensor(inputs[name], self.device) * to_tensor(is_kept, self.device)
            for name, is_kept in are_kept.items()
        }

    def outputs(self, features: Matrix | MultiDataSet, *, is_training: bool = False) -> ByHead:
        """Each head's outputs. A module that sees padding gets none, and runs once for each length among the rows."""
        run = partial(self.run, is_training=is_training, autocast=bool(self._model.autocast))
        masks = getattr(features, "features_masks", {}).values()
        if not self._model.sees_padding or all(mask.all() for mask in masks):
            return run(self._padded(features))
        self.require_separable(is_training)
        return padding.outputs_by_length(run, padding.by_length(features))

    def _padded(self, features: Matrix | MultiDataSet) -> Matrix | MultiDataSet:
        is_multi = isinstance(features, MultiDataSet)
        return padding.with_pad_tokens(features, self._model.pad_tokens, self.device) if is_multi else features

    def require_separable(self, is_training: bool) -> None:
        """Refuse a module that cannot run on a minibatch's rows apart, as one that sees padding must."""
        norms = (layer for layer in self.module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm))
        if is_training and any(layer not in self._kept_in_eval for layer in norms):
            raise DataError(
                "The rows differ in length, and padding changes the module's outputs. Its batch norm needs whole "
                f"minibatches, so the rows cannot run apart either. {padding.USE_THE_MASK}"
            )

    def run(self, features: Matrix | MultiDataSet, *, is_training: bool = False, autocast: bool = False) -> ByHead:
        """One call of the module, on just those inputs."""
        self._set_mode(is_training)
        rows = len(features) if isinstance(features, MultiDataSet) else features.shape[0]
        try:
            with torch.autocast(self.device.type, torch.bfloat16) if autocast else nullcontext():
                returned = self.call(features)
        except ValueError as error:
            if rows == 1 and "more than 1 value per channel" in str(error):
                raise ValueError(
                    "Batch norm cannot train on a minibatch of one row. A small shard has small minibatches, "
                    "so raise batch_size or any micro_batch_size, use fewer workers, or leave repartition on."
                ) from error
            raise
        return self.selected(returned, rows)

    def _set_mode(self, is_training: bool) -> None:
        make_current(self.device)
        if self._is_training != is_training:
            self.module.train(is_training)
            for layer in self._kept_in_eval:
                layer.eval()
            self._is_training = is_training

    def call(self, features: Matrix | MultiDataSet) -> Any:
        return self._call(features)

    def selected(self, returned: Any, rows: int) -> ByHead:
        outputs = calling.select(returned, self._output, self._heads)
        # A squeeze() in the module also removes the axis of the rows, when there is only one.
        return {
            name: output[None] if rows == 1 and output.shape[:1] != (1,) else output for name, output in outputs.items()
        }

    def mean_loss(self, outputs: ByHead, rows: Rows, whole: Rows | None = None) -> torch.Tensor:
        """The rows' weighted mean loss, added up over the heads. For a part of ``whole``, its share of that one's."""
        weights = None if rows.weights is None else to_tensor(rows.weights, self.device)
        labels, masks = self._labels(rows)
        if self._heads is not None and callable(self._loss) and not losses.has_reduction(self._loss):
            if masks and "masks" not in inspect.signature(getattr(self._loss, "forward", self._loss)).parameters:
                raise TypeError(f"The labels {list(masks)} are masked. Give the loss function a parameter named masks.")
            outputs = {
                name: output.float() if output.is_floating_point() else output for name, output in outputs.items()
            }
            mean = losses.mean_loss(self._loss(outputs, labels, **({"masks": masks} if masks else {})), weights)
            return mean if whole is None else mean * (len(rows) / len(whole))
        parts, (all_labels, all_masks) = [], (labels, masks) if whole is None else self._labels(whole)
        for (head, output), name in zip(outputs.items(), self._heads or labels, strict=True):
            loss, reading = for_head(self._loss, head), self._model.readings.get(head, [])
            # The default losses take logits. The user's takes what the module gives.
            output = losses.as_scores(output, [step for step in reading if loss is None or step == "classes_first"])
            task = for_head(self._model.task, head)
            parts.append(losses.head_loss(loss, task, output, labels[name], masks.get(name), weights))
            if whole is not None and getattr(loss, "reduction", None) != "sum":
                own = losses.divisor(loss, task, labels[name], masks.get(name))
                of_all = losses.divisor(loss, task, all_labels[name], all_masks.get(name))
                parts[-1] = losses.share_of(parts[-1], own, of_all)
        return sum(parts[1:], parts[0])

    def _labels(self, rows: Rows) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        return to_tensors(labels_of(rows), self.device), to_tensors(getattr(rows, "labels_masks", {}), self.device)

    def _scores(self, outputs: ByHead) -> ByHead:
        scores = {head: losses.as_scores(outputs[head], self._model.readings.get(head, [])) for head in outputs}
        return {head: score[:, None] if score.dim() == 1 else score for head, score in scores.items()}

    def _for_numpy(self, outputs: ByHead) -> Outputs:
        arrays = {head: score.cpu().numpy() for head, score in self._scores(outputs).items()}
        return arrays[None] if self._heads is None else arrays


def inputs_of(rows: Rows) -> Matrix | MultiDataSet:
    return rows if isinstance(rows, MultiDataSet) else rows.features


def labels_of(rows: Rows) -> dict[str, np.ndarray]:
    return rows.labels if isinstance(rows, MultiDataSet) else {"": rows.labels}


def _moved(loss: object, device: torch.device) -> object:
    if isinstance(loss, Mapping):
        return {name: _moved(of_head, device) for name, of_head in loss.items()}
    return loss.to(device) if isinstance(loss, nn.Module) else loss
