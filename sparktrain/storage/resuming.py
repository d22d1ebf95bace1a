"""What a checkpoint holds besides the model, and how a fit takes it up."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sparktrain import checks
from sparktrain.checks import Auto
from sparktrain.data.encoding.encoder import Encoder, Summary
from sparktrain.data.encoding.schema import require_like_training
from sparktrain.data.shards.chunks import Contents
from sparktrain.errors import DataError
from sparktrain.models.base import Model
from sparktrain.optim.base import Optimizer
from sparktrain.serialization import deserialize, serialize
from sparktrain.storage import identity
from sparktrain.storage.checkpoints import Checkpoint
from sparktrain.training.journal import Journal
from sparktrain.training.observers.callbacks import OWN_KEY, state_keys
from sparktrain.training.observers.stats import Event
from sparktrain.training.options import FitOptions, Options
from sparktrain.training.state import State

logger = logging.getLogger("sparktrain")


class Resumption:
    """Notes each fact about a fit as it becomes known. With a checkpoint, it first holds the fact against that."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint
        self._before: dict[str, Any] = checkpoint.notes["identity"] if checkpoint else {}
        self._now: dict[str, Any] = {}

    def check_options(self, options: FitOptions, model: Model, arguments: Mapping[str, object]) -> None:
        now = identity.of_options(options, arguments)
        self._now["hooks"] = [type(hook).__name__ for hook in options.hooks]
        if self._checkpoint:
            identity.require_same_kind(self._checkpoint.path, self._checkpoint.parts["model"], model)
            before, chosen = self._before["options"], self._checkpoint.notes["config"]
            now |= {name: "auto" for name in now if before.get(name) == "auto" and chosen.get(name) == now[name]}
            for key, state in self._checkpoint.parts["resume"]["callback_states"].items():
                if state and key not in (OWN_KEY, *state_keys(options.callbacks)):
                    raise ValueError(
                        f"The checkpoint {self._checkpoint.path} holds the state of the callback {key}, which this "
                        "fit lacks. Resume with the same callbacks."
                    )
            if self._now["hooks"] != self._before["hooks"]:  # Mending a hook is a good reason to resume.
                logger.warning(
                    "The checkpoint had the hooks %s, and this fit has %s.", self._before["hooks"], self._now["hooks"]
                )
        self._check("options", now)

    def shards(self, wanted: int) -> int:
        return self._now.setdefault("shards", self._before.get("shards", wanted))

    def rows(self, found: int) -> int:
        """The rows of an epoch. A checkpoint's count stays, since its rounds were cut by it."""
        return self._checkpoint.notes["config"]["rows"] if self._checkpoint else found

    def workers(self, wanted: int) -> int:
        return self._now.setdefault("workers", self._before.get("workers", wanted))

    def reader(self, planned: Encoder, schema: pa.Schema) -> Encoder:
        """The encoder to read the rows with. A checkpoint's stays, whatever a new fit would choose."""
        if not self._checkpoint:
            return planned
        path, kept = self._checkpoint.path, self._checkpoint.parts["encoder"]
        identity.require_same(path, identity.of_columns(kept), identity.of_columns(planned))
        try:
            require_like_training(kept, schema, "the training data", labelled=True)
        except DataError as error:
            raise identity.refusal(path, str(error).split(". ")[0]) from None
        return kept.reading_row_ids(schema.names)

    def check_summary(self, encoder: Encoder, summary: Summary) -> None:
        now = self._now["model"] = identity.of_summary(encoder, summary)
        if self._checkpoint:
            before = {name: self._before["model"].get(name, fact) for name, fact in now.items()}
            identity.require_same(self._checkpoint.path, before, now)

    def model(self, given: Model) -> Model:
        return (
            given.with_dense_embeddings() if self._checkpoint and not self._checkpoint.parts["state"].tables else given
        )

    def check_model(self, stored: object, encoder: Encoder) -> None:
        serialize({"The model": stored, "The encoder": encoder}, {})  # What cannot be saved fails before any round.
        if self._checkpoint:
            before = identity.of_model(self._checkpoint.parts["model"])
            identity.require_same(self._checkpoint.path, before, identity.of_model(stored))

    def settled(self, options: Options, epochs: int | Auto) -> tuple[Options, int | Auto]:
        """Each ``"auto"`` as the checkpoint's fit chose it, which may have been under another release's rules."""
        if not self._checkpoint:
            return options, epochs
        config = self._checkpoint.notes["config"]
        chosen = {
            name: deserialize(config.get(name, "auto"), {})
            for name in options.SETTLED
            if checks.is_auto(getattr(options, name))
        }
        return replace(options, **chosen).resumed(config), config["epochs"]

    def check_optimizer(self, optimizer: Optimizer | None) -> None:
        if optimizer and optimizer.identity:
            self._check("optimizer", dict(optimizer.identity))

    def check_rows(self, contents: Sequence[Contents]) -> None:
        self._now["rows"] = identity.of_shards(contents)
        if self._checkpoint:
            identity.require_same_rows(self._checkpoint.path, self._before["rows"], self._now["rows"])

    def restore(self, journal: Journal) -> State | None:
        if not self._checkpoint:
            return None
        path, parts, notes, routed = self._checkpoint
        journal.history, journal.rounds, journal.best_epoch = notes["history"], notes["rounds"], notes["best_epoch"]
        journal.evaluations = parts["resume"].get("evaluations", {})
        journal.callback_states = parts["resume"]["callback_states"]
        is_latest = parts["resume"]["is_best"]
        journal.best_state = parts["state"] if is_latest else parts["resume"]["best_state"]
        journal.stats.events[:0] = [Event(*event) for event in notes["stats"]]
        journal.routing.restore(parts["resume"].get("records", b""), routed)
        journal.is_ended = parts["resume"].get("is_ended", False)
        logger.info("Resuming from %s", path)
        if journal.is_ended:
            logger.warning(
                "A callback ended the fit in %s, so its model is returned as it stands. A callback that only "
                "pauses a fit calls context.stop(resumable=True). To train on now, pass the model to a new fit.",
                path,
            )
        return parts["state"]

    def with_own(
        self, parts: dict[str, object], notes: dict[str, object], journal: Journal
    ) -> tuple[dict[str, object], dict[str, object]]:
        """A saved model's parts and notes, with what makes them a checkpoint."""
        for key, state in journal.callback_states.items():
            try:
                serialize(state, {}, "context.state")
            except TypeError as error:
                cause = str(error).split(". ")[0]
                raise TypeError(f"In the callback {key}, {cause}. Keep JSON's types and arrays there.") from None
        is_best = journal.best_state is parts["state"]
        own = {"callback_states": journal.callback_states, "evaluations": journal.evaluations, "is_best": is_best}
        own |= {"is_ended": journal.is_ended, "records": journal.routing.saved()}
        own["best_state"] = None if is_best else journal.best_state
        return {**parts, "resume": own}, {**notes, "identity": self._now}

    def _check(self, name: str, now: identity.Identity) -> None:
        self._now[name] = now
        if self._checkpoint:
            identity.require_same(self._checkpoint.path, self._before[name], now)
