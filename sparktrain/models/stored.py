"""A ``TorchModel`` as a saved model holds it. Reading this needs no torch, and runs no code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparktrain.serialization import storable


@storable
@dataclass(frozen=True, kw_only=True, eq=False)
class StoredTorchModel:
    class_name: str
    task: Any  # One for all outputs, or pairs of an output's name and its task.
    output: str | int | None
    autocast: str | None
    readings: Sequence[Any]  # Each output's name, and what turns it into logits or values.
    own_code: Sequence[str]  # Which of "loss", "output" and "preprocess" were code, and so are only in the pickle.
    trained: Sequence[Any]  # The name and shape of each parameter in the flat vector, in order.
    buffers: Sequence[Any]  # The same for the buffers.
    frozen: Sequence[Any]  # The name and values of each parameter that is not trained.
    pickled: np.ndarray | None  # The module without its tensors, and the loss and output; None if they do not pickle.
    ignores_masks: bool | None = None  # True if the module takes masks, but was trained without them.
    row_tables: Sequence[str] = ()  # Those of the trained parameters that are not in the flat vector.
    row_rate: float = 0.0
    # For each: its name and column, the embeddings that it indexes, and if they can grow.
    id_inputs: Sequence[Any] = ()
    shared_ids: Sequence[Any] | None = None
    is_keras: bool = False
    pad_tokens: Sequence[Any] = ()  # The name of each input that is not padded with zeros, and its token.
    sees_padding: bool = False
    scoring_rows: int = 256
    micro_batch_size: int | None = None
    language: Sequence[Any] | None = None

    def as_given(self) -> StoredTorchModel:
        """Without its code, and without what a trial on two rows found, which another release may find otherwise.

        Nor has it its micro-batches, as a fit that ran out of memory resumes with smaller ones.
        """
        found: dict[str, Any] = {"readings": (), "pad_tokens": (), "sees_padding": False, "language": None}
        return replace(self, pickled=None, scoring_rows=0, micro_batch_size=None, **found)
