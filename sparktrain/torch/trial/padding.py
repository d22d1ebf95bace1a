"""Whether a module ignores padding, and with which token."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from sparktrain.data.dataset import MultiDataSet
from sparktrain.torch.calling import ByHead
from sparktrain.torch.devices import CPU
from sparktrain.torch.losses import IGNORED
from sparktrain.torch.networks.padding import with_pad_tokens
from sparktrain.torch.tables import Table
from sparktrain.torch.trial.weights import replaced_weights, without_zeros

Run = Callable[[MultiDataSet], ByHead]


def ignored_tokens(module: nn.Module, run: Run, sample: MultiDataSet, *, holds_labels: bool) -> dict[str, int] | None:
    """What to pad the inputs with, where that is not zero. ``None`` if the module sees any padding that it is given.

    If the sample ``holds_labels`` among its inputs, those may need the class that a loss skips.
    """
    with replaced_weights(module, without_zeros):
        skipped = [{name: IGNORED} for name in _whole_numbers(sample)] if holds_labels else []
        candidates = (tokens | labels for tokens in _candidates(module, sample) for labels in [{}, *skipped])
        return next((tokens for tokens in candidates if _is_ignored(run, sample, tokens)), None)


def _whole_numbers(sample: MultiDataSet) -> list[str]:
    return [name for name in sample.features_masks if sample.features[name].dtype.kind in "iu"]


def _candidates(module: nn.Module, sample: MultiDataSet) -> Iterator[dict[str, int]]:
    """Zeros, and then each pad token that a config or an embedding declares, in each input of whole numbers."""
    yield {}
    declared = [getattr(getattr(layer, "config", None), "pad_token_id", None) for layer in module.modules()]
    declared += [layer.padding_idx for layer in module.modules() if isinstance(layer, Table)]
    names = _whole_numbers(sample)
    for token in dict.fromkeys(token for token in declared if isinstance(token, int) and token):
        yield from ({name: token} for name in names)
        if len(names) > 1:
            yield dict.fromkeys(names, token)


def _is_ignored(run: Run, sample: MultiDataSet, tokens: dict[str, int]) -> bool:
    """Compare rows alone with the same rows padded. A module may refuse some lengths, but one pair must run."""
    longest, verdicts = max(mask.shape[1] for mask in sample.features_masks.values()), list[bool]()
    for pairs in ([(1, 3), (6, 12)], [(max(longest // 2, 1), max(longest, 2)), (longest, 2 * longest)]):
        for length, width in () if verdicts else pairs:
            with suppress(Exception):
                alone = run(resized(sample, length, length))
                padded = run(with_pad_tokens(resized(sample, length, width), tokens, CPU))
                verdicts += [_agree(alone[head], padded[head]) for head in alone if alone[head].isfinite().all()]
    return bool(verdicts) and all(verdicts)


def resized(sample: MultiDataSet, length: int, width: int) -> MultiDataSet:
    """Each row's values cut or repeated to that length, and padded to that width."""
    features, is_kept = dict(sample.features), np.tile(np.arange(width) < length, (len(sample), 1))
    for name, mask in sample.features_masks.items():
        places = np.arange(width) % np.maximum(mask.sum(axis=1), 1)[:, None]
        features[name] = features[name][np.arange(len(sample))[:, None], places]
        features[name][~is_kept] = 0
    return MultiDataSet(features, features_masks=dict.fromkeys(sample.features_masks, is_kept))


def _agree(alone: torch.Tensor, padded: torch.Tensor) -> bool:
    """Whether the outputs are the same. Those for each place are compared only where the row has values."""
    own = padded[tuple(slice(size) for size in alone.shape)]
    return own.shape == alone.shape and bool((own - alone).abs().max() <= 1e-4 * alone.abs().max() + 1e-7)
