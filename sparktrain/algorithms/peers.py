"""A worker's life in the mesh: meet the others, and then do what the driver says until it ends the meeting."""

from __future__ import annotations

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from sparktrain import checks
from sparktrain.data.shards.shard import Shard
from sparktrain.errors import DivergenceError, TrainingError
from sparktrain.mesh.access import Access, Address, address_towards, address_within, is_wildcard
from sparktrain.mesh.node import DRIVER, LostError, Node
from sparktrain.mesh.options import MeshOptions
from sparktrain.spark.exchange import messages
from sparktrain.training.evaluation import Evaluation
from sparktrain.training.result import ParameterAveragingTrainingResult as Result
from sparktrain.training.schedule import Round
from sparktrain.training.state import State
from sparktrain.training.worker import Job


@dataclass(frozen=True, kw_only=True)
class PeerContext:
    """What one worker has once the meeting has begun."""

    node: Node
    size: int  # How many workers there are.
    job: Job
    worker: int
    shards: Mapping[str, Shard]
    gpu: int | None


class Member(ABC):
    """One worker's share of the training. All workers are told the same, and work in step."""

    @abstractmethod
    def train(self, round: Round) -> tuple[Result, Any]:
        """Commit the round, and give this worker's result and anything for ``Scheme.complete``.

        All workers raise a ``DivergenceError``, or none does.
        """

    @abstractmethod
    def validate(self) -> Evaluation: ...

    @abstractmethod
    def snapshot(self) -> Any:
        """This worker's part of the state."""


class Scheme(ABC):
    """A way to train in the mesh: how the state is divided, and what each worker does with its part."""

    rounds_at_once = 256

    @abstractmethod
    def member(self, seat: PeerContext, part: Any) -> Member: ...

    @abstractmethod
    def split(self, state: State, size: int) -> list[Any]: ...

    @abstractmethod
    def join(self, parts: Sequence[Any]) -> State: ...

    @abstractmethod
    def largest_message(self, state: State) -> int:
        """A bound in bytes on the arrays of one message."""

    def complete(self, result: Result, extras: Sequence[Any]) -> Result:
        """A round's result as listeners get it. On its own it has no arrays."""
        return result

    def can_restart_after(self, round: Round) -> bool:
        """Whether the state then is all that the workers need to go on exactly."""
        return True


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    driver: Address
    access: Access
    options: MeshOptions
    largest_message: int


def attend(rendezvous: Rendezvous, rank: int, checksum: int | None, join: Callable[[Node, int, Any], Member]) -> str:
    """Serve the driver, and give the reason why that ended. With no ``checksum``, the shard is absent."""
    try:
        host, bound = _own_address(rendezvous)
        node = Node(rank, bound, rendezvous.access, rendezvous.options, rendezvous.largest_message)
    except (OSError, TrainingError) as error:
        return str(error)
    with closing(node):
        node.connect(DRIVER, rendezvous.driver)
        node.send([DRIVER], {"address": (host, node.port), "checksum": checksum})
        try:
            _serve(node, join)
        except LostError as error:
            alarm = error.cause, False
        except Exception as error:
            summary = "".join(traceback.format_exception_only(error)).strip()
            alarm = f"Python code failed on an executor with {summary}\n\n{traceback.format_exc().rstrip()}", True
        node.send([DRIVER], alarm, is_alarm=True)
        node.await_driver()
        return alarm[0]


def _own_address(rendezvous: Rendezvous) -> tuple[str, str]:
    """The address that the others call, and the one to listen on."""
    option = rendezvous.options.bind_address
    if checks.is_auto(option) or is_wildcard(option):
        host = address_towards(rendezvous.driver.host)
        return host, option if is_wildcard(option) else host
    if (found := address_within(option)) is None:
        raise TrainingError(f"An executor has no address in bind_address={option!r}. Give a subnet that all are in.")
    return found, found


def _serve(node: Node, join: Callable[[Node, int, Any], Member]) -> None:
    addresses = node.receive(DRIVER)
    for rank, address in enumerate(addresses):
        if rank != node.rank:
            node.connect(rank, Address(*address))
    member = join(node, len(addresses), node.receive(DRIVER))
    while True:
        order, argument = node.receive(DRIVER)
        if order == "train":
            node.send([DRIVER], _train(member, [Round(*each) for each in argument]))
        else:
            node.send([DRIVER], {"validate": member.validate, "snapshot": member.snapshot}[order]())


def _train(member: Member, rounds: Sequence[Round]) -> dict[str, Any]:
    done: list[Any] = []
    for round in rounds:
        try:
            result, extra = member.train(round)
        except DivergenceError as error:
            return {"rounds": done, "diverged": str(error)}
        done.append((messages.of_result(result), extra))
    return {"rounds": done, "diverged": None}
