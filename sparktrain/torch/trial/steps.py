"""The trial's steps, in their order."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from sparktrain.data.dataset import Matrix, MultiDataSet, Rows
from sparktrain.data.encoding.schema import by_name
from sparktrain.errors import DataError
from sparktrain.models.base import Outputs
from sparktrain.models.signature import Signature
from sparktrain.randomness import generator
from sparktrain.torch import calling, losses, modules, tables
from sparktrain.torch.base import ModuleModel
from sparktrain.torch.devices import CPU
from sparktrain.torch.networks.network import TorchNetwork, inputs_of, labels_of
from sparktrain.torch.networks.padding import USE_THE_MASK
from sparktrain.torch.networks.unlabelled import UnlabelledNetwork
from sparktrain.torch.trial import checks, matrices, work
from sparktrain.torch.trial.padding import ignored_tokens, resized
from sparktrain.torch.trial.weights import replaced_weights, without_zeros

_OF_TOKENS = re.compile("For(Sequence|Token)Classification|For(Causal|Masked)LM|LMHeadModel")
_MOST_OUTPUT_VALUES = 2**24  # In one call while scoring.


def try_out(model: ModuleModel, kind: type[TorchNetwork], signature: Signature, sample: Rows, seed: int) -> None:
    """Run the model's private module on the sample, refuse a mismatch, and write the findings into the model."""
    sample = _with_labels_everywhere(sample) if kind is UnlabelledNetwork else sample
    features = inputs_of(sample)
    model.ignores_masks, model.hidden_matrices, model.pad_tokens, model.sees_padding = False, [], {}, False
    model.language, model.scoring_rows = None, ModuleModel.scoring_rows
    with checks.explained(features, signature):
        _shape_lazy_layers(model.module, features)
        if not modules.trained_parameters(model.module):
            raise DataError("The module has no parameter to train. Set requires_grad on at least one.")
        _take_out_tables(model, signature)
        network = kind(model, signature, CPU)
        network.initialize(generator(seed, "initialize"))
        with checks.NoIndicesFromNormalized(signature, features), torch.no_grad():
            if tables.vocabulary_sizes(signature) and isinstance(features, MultiDataSet):
                model.id_inputs = _id_inputs(model, network, signature, features)
            network.outputs(features)
        model.readings = network.readings(sample)
        with torch.enable_grad():
            model.hidden_matrices = matrices.hidden(network.module, network.outputs(features).values())
        if not (is_unlabelled := isinstance(network, UnlabelledNetwork)):
            _measure_outputs(model, signature, sample, network.forward(features))
        network.score(sample)
        with torch.enable_grad():
            loss = network.mean_loss(network.outputs(features), sample)
            strays = modules.stray_parameters(loss, network.module)
        if isinstance(features, MultiDataSet) and features.features_masks:
            network.attach(network.first_tables(generator(seed, "tables")))
            tokens = ignored_tokens(network.module, network.run, features, holds_labels=is_unlabelled)
            model.pad_tokens, model.sees_padding = tokens or {}, tokens is None
        runs_by_length = model.sees_padding and model.preprocess is None  # A function's rows may all have one length.
        if runs_by_length:
            network.require_separable(is_training=True)
        if isinstance(network, UnlabelledNetwork):
            _try_own_loss(model, network, sample, loss)
        network.require_same_in_parts(sample)
        model.splits_by_length = _has_independent_rows(model, is_unlabelled)
        model.products = work.products(network.module, network.outputs, sample)
        model.last_layer = work.last_layer(network.module, network.outputs, sample)
    checks.report_strays(strays, model.module)
    model.scoring_rows = min(model.scoring_rows, model.micro_batch_size or model.scoring_rows)
    if runs_by_length:
        warnings.warn(
            f"Padding the input {next(iter(features.features_masks))!r} changes the module's outputs, so it runs "
            f"once for each length in a minibatch, which is slow. {USE_THE_MASK} An input's mask is passed to a "
            "parameter of forward with its name and _mask.",
            stacklevel=6,
        )


def _with_labels_everywhere(sample: Rows) -> Rows:
    """Replace the class that a loss skips, since a mean over no token at all is NaN and shows nothing."""
    if not isinstance(sample, MultiDataSet):
        return sample
    filled = {
        name: np.where(own == losses.IGNORED, np.indices(own.shape).sum(0) % 2, own).astype(own.dtype)
        for name, own in sample.features.items()
        if own.dtype.kind == "i"
    }
    return replace(sample, features=sample.features | filled)


def _is_torchs(value: object) -> bool:
    return type(value).__module__.startswith("torch.nn.")


def _has_independent_rows(model: ModuleModel, is_unlabelled: bool) -> bool:
    """Whether no row affects another's loss, also in training. That is known of Hugging Face's models of tokens."""
    own_losses = [loss for loss in by_name(model.loss).values() if not (loss is None or _is_torchs(loss))]
    if own_losses or callable(model.output) or model.sees_padding or (is_unlabelled and model.language is None):
        return False
    layers = list(model.module.modules())
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) or layer._forward_hooks for layer in layers):
        return False
    are_known = all(type(layer).__module__.startswith(("torch.", "transformers.", "peft.")) for layer in layers)
    return are_known and any(_OF_TOKENS.search(type(layer).__name__) for layer in layers)


def _shape_lazy_layers(module: nn.Module, features: Matrix | MultiDataSet) -> None:
    if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        with torch.no_grad():
            calling.caller(module.to(CPU).float().eval(), CPU)(features)


def _take_out_tables(model: ModuleModel, signature: Signature) -> None:
    """Replace the sparse embeddings by placeholders. In a warm start, those grow by the ids that were added."""
    if model.row_tables is None:
        model.row_tables = tables.sparse_names(model.module)
        model.first_rows = tables.take_out(model.module, model.table_sizes)
        model.row_rate = tables.rate_for(model.first_rows.values())
    sizes = tables.vocabulary_sizes(signature)
    for name, _, embeddings, can_grow in model.id_inputs:
        if can_grow and name in sizes:
            tables.take_out(model.module, dict.fromkeys(embeddings, sizes[name]))


def _id_inputs(model: ModuleModel, network: TorchNetwork, signature: Signature, features: MultiDataSet) -> list[Any]:
    """For each input of ids: its name, its column, the embeddings that it indexes, and whether they can grow.

    They can if all are row tables of just the input's size, which no input with other ids indexes.
    """
    sizes, table_sizes = tables.vocabulary_sizes(signature), model.table_sizes
    indexed = tables.indexed_by_ids(network.module, network.outputs, features, sizes)
    leaders = {name: group[0] for group in model.shared_ids for name in group}
    uses = Counter(table for _, table in {(leaders.get(name, name), own) for name in indexed for own in indexed[name]})
    found = []
    for (name, embeddings), ids in zip(indexed.items(), signature.ids, strict=True):
        are_its_own = all(table_sizes.get(table) == sizes[name] and uses[table] == 1 for table in embeddings)
        found.append([name, ids.column, embeddings, bool(embeddings) and are_its_own])
    return found


def _measure_outputs(model: ModuleModel, signature: Signature, sample: Rows, outputs: Outputs) -> None:
    """Check their widths, and choose how many rows to score at once. A token may get a whole vocabulary's logits."""
    for name, head in (signature.heads or {"": signature}).items():
        checks.require_width(name, head, outputs[name] if name else outputs)
    heads = signature.heads or {}
    model.output_widths = {name: outputs[name].size // labels_of(sample)[name].size for name in heads}
    values = sum(max(head.head.places, 1) * model.output_widths[name] for name, head in heads.items())
    model.scoring_rows = max(min(_MOST_OUTPUT_VALUES // max(values, 1), ModuleModel.scoring_rows), 1)


def _try_own_loss(model: ModuleModel, network: UnlabelledNetwork, sample: Any, loss: torch.Tensor) -> None:
    if not loss.requires_grad:
        raise DataError(
            "The module's loss has no gradient. Compute it from the parameters, without detach() or item()."
        )
    samples = [sample]
    if masks := getattr(sample, "features_masks", None):  # The sample's own rows may have no token to predict.
        longer = max(mask.shape[1] for mask in masks.values()) + 1
        samples += [resized(sample, length, length) for length in (min(longer, 8), longer)]
    shapes = set()
    with replaced_weights(network.module, without_zeros):
        for rows in samples:
            with suppress(Exception) if rows is not sample else nullcontext():  # A module may refuse a length.
                model.language = model.language or network.language(rows)
                shapes |= {network.forward(inputs_of(rows)).shape[1:]} if model.output is not None else set()
    if len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
        raise DataError(
            f"With label=None, output must pick one vector of a fixed length for each row, but a row's has the shape "
            f"{max(shapes)}. Pool or flatten it in an output function."
        )
