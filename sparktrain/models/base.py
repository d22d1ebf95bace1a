"""The interface between models and training: a ``Model`` is settings, and builds a live ``Network``."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, SupportsFloat

import numpy as np

from sparktrain.data.batch import Batch
from sparktrain.data.dataset import Matrix, MultiDataSet, Rows
from sparktrain.data.encoding.encoder import Encoder
from sparktrain.data.encoding.schema import Needs
from sparktrain.data.shards.shard import Shard
from sparktrain.data.shards.survey import of_shard
from sparktrain.models.change import Change
from sparktrain.models.recipe import Recipe
from sparktrain.models.row_table import RowTable
from sparktrain.models.signature import Signature
from sparktrain.optim.base import Optimizer, Updater
from sparktrain.optim.matrices import Matrices
from sparktrain.optim.rows import RowGradient

Shapes = Mapping[str, tuple[int, ...]]
Outputs = Any  # An array with a row for each example or, for named labels, a dict of them.
_MOST_GROWTH = 32  # Of a network's weights for a number, when a warm start rescales it.


class Values(NamedTuple):
    """All that training changes in a network, in NumPy."""

    parameters: np.ndarray
    buffers: np.ndarray  # float32 that is averaged but not trained.
    counters: np.ndarray  # int64, of which the workers' largest value is kept.


class Network(ABC):
    """A live model, as hooks and listeners see it.

    Attributes:
        named_parameters: Writable views of ``flat_parameters``, and any row tables, by name.
        random: A generator that derives from the seed, the round and the worker, for noise that a retry repeats.
    """

    named_parameters: Mapping[str, Any]
    random: np.random.Generator
    _flat: np.ndarray
    hidden_matrices = Matrices()  # All but embeddings and the output layer.
    row_gradients: Mapping[str, RowGradient] = MappingProxyType({})  # By table, from the latest ``loss_and_gradient``.

    @property
    def flat_parameters(self) -> np.ndarray:
        """All trained parameters but row tables. Assigning to it copies into it, so that the views stay valid."""
        return self._flat

    @flat_parameters.setter
    def flat_parameters(self, values: np.ndarray) -> None:
        self._assign(values)

    def _assign(self, values: np.ndarray) -> None:
        self._flat[:] = values

    def load(self, values: Values) -> None:
        self._assign(values.parameters)

    def export(self) -> Values:
        """The present values, which may be views of the live ones."""
        return Values(self._flat, np.zeros(0, np.float32), np.zeros(0, np.int64))

    def first_tables(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        """The row tables that training starts from."""
        return {}

    def attach(self, tables: Mapping[str, np.ndarray]) -> None:
        """Read those row tables from now on. They stay the caller's, who changes them in place."""
        self.named_parameters = MappingProxyType({**self.named_parameters, **tables})

    def rows_changed(self, name: str, keys: np.ndarray) -> None:  # noqa: B027
        """For a network that keeps a copy of a table on its device."""

    def start_round(self, random: np.random.Generator) -> None:
        self.random = random

    # A deep copy of hooks or listeners. What they hold of the model, the copy holds of this network.
    def own_copy(self, objects: Any) -> Any:
        return copy.deepcopy(objects)

    def updater(self, optimizer: Optimizer, state: np.ndarray | None) -> Updater:
        """One that trains this network, from a copy of ``state`` or else from the initial one."""
        own = optimizer.initial_state(self._flat) if state is None else state.copy()
        return Updater(optimizer, self._flat, own, self.hidden_matrices)

    def penalty(self) -> float:
        """What the gradient covers besides the loss."""
        return 0.0

    def ignored_label(self, head: str) -> int:
        """The class index that marks an element of an array of labels as having none."""
        return -100

    def stage(self, shard: Shard) -> Any:
        """The shard, or a copy of it that is nearer to where the network computes."""
        return shard

    def private_state(self) -> object:
        """What ``load`` does not set. While that stays equal, the network may serve other rounds and workers.

        ``None`` has a new one built each time, which costs little for a built-in model.
        """
        return None

    def freeze(self) -> None:  # noqa: B027
        """Promise that the parameters will not change again, so that what is derived from them may be kept."""

    def traced(self, features: Any) -> Outputs:
        """A user's network's ``forward``, on the symbols of an ONNX graph."""
        raise NotImplementedError

    @abstractmethod
    def initialize(self, random: np.random.Generator) -> None:
        """Set the parameters that training starts from."""

    @abstractmethod
    def forward(self, features: Batch | Matrix | MultiDataSet) -> Outputs:
        """Compute the raw outputs, for prediction. A built-in network's batch may hold the symbols of a graph."""

    @abstractmethod
    def score(self, rows: Any) -> tuple[Outputs, float]:
        """The raw outputs, and ``sum(weight * loss)``."""

    @abstractmethod
    def loss_and_gradient(self, minibatch: Any) -> tuple[SupportsFloat, Any]:
        """``sum(weight * loss) / rows``, and the gradient of that plus any penalty. The next call overwrites it."""


class Model(ABC):
    """What to train. The widths and classes come from the data."""

    task: Any
    is_users_code: ClassVar[bool] = False
    scoring_rows = 8192  # How many rows to predict at once.
    sees_padding = False  # Padding a row changes its outputs.

    @property
    def frozen_size(self) -> int:
        """How many weights it holds that training does not change."""
        return 0

    def __post_init__(self) -> None:  # noqa: B027
        """Check the options."""

    @property
    def recipe(self) -> type[Recipe]:
        """Its rules for ``"auto"``."""
        return Recipe

    @property
    def own_loss(self) -> Callable[..., Any] | None:
        """The user's function, if that is a built-in model's loss."""
        return None

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def ends_in_log_odds(self) -> bool:  # Whether its last parameters are a bias for each class's log-odds.
        return False

    @property
    def needs(self) -> Needs:
        return Needs(self.task, is_linear=self.is_linear, extrapolates=self.is_linear and self.task == "regression")

    @property
    def local_gpus(self) -> int:
        """How many of this machine's GPUs the model would use."""
        return 0

    def on_cpu(self) -> Model:
        """The same model for the driver, which need not have the workers' device."""
        return self

    def for_scoring(self) -> Model:
        """The same model for this machine, which need not have the device that it was trained on."""
        return self

    def leave_other_gpus(self, gpu: int | None) -> None:  # noqa: B027
        """Free what this process keeps of the model on any other."""

    def with_classes(self, encoder: Encoder, seed: int) -> tuple[Model, Encoder]:
        """The model and the newly fitted encoder, with the classes in the order of the model's outputs."""
        return self, encoder

    def for_export(self, encoder: Encoder) -> Encoder:
        """What encodes rows for the model once it has left the library."""
        return encoder

    def bind(self, signature: Signature, sample: Rows, seed: int) -> Model:
        """The model that the workers get, once the data is known and before the first round."""
        return self

    def with_outputs(self, encoder: Encoder) -> Encoder:
        """The encoder, with what binding has shown of the model's outputs."""
        return encoder

    def without_trained_values(self) -> AbstractContextManager[object]:
        """Inside, a bound model pickles without the values that a state brings the workers anyway."""
        return nullcontext()

    def with_dense_embeddings(self) -> Model:
        """For a module whose embeddings must stay in the dense vector, as they are in an earlier checkpoint."""
        return self

    def without_weights(self) -> Model:
        """A copy that may lack large weights, to prove that its code reaches the executors."""
        return self

    def table_of(self, column: str) -> str | None:
        """The parameter with a row for each of that column's ids."""
        return column

    @property
    def table_sizes(self) -> dict[str, int]:
        """The rows of each row table, unless each is a column's, with its name and a row for each id."""
        return {}

    @property
    def growing_inputs(self) -> Sequence[str]:
        """The inputs to which a warm start may add categories and ids."""
        return ["features"]

    def rows_of_features(self, change: Change) -> tuple[str, np.ndarray] | None:
        """For a warm start: the dense parameter that gains a row with each new flag, and its rows' earlier places."""
        return "weights_0", change.feature_origins

    def carry(self, named: dict[str, np.ndarray], earlier: Any, change: Change) -> None:
        """Change the earlier model's parameters, which have the new flags' rows, to suit the numbers' new scales."""
        weights, numbers = named["weights_0"], change.now.numbers
        if not self.is_linear:  # Far larger weights could never be unlearned, so such a number keeps those that it had.
            is_kept = change.scales <= _MOST_GROWTH
            change = replace(change, scales=np.where(is_kept, change.scales, 1), shifts=change.shifts * is_kept)
        if "bias_0" in named:
            named["bias_0"] = named["bias_0"] + (change.shifts @ weights[numbers]).astype(np.float32)
        weights[numbers] *= change.scales[:, None]

    def grown(self, signature: Signature, change: Change, survey: Any) -> Model:
        """The surveyed model, with room for what a warm start's rows bring."""
        return self

    def numbers_to_sample(self, signature: Signature) -> np.ndarray | None:
        """For a model that is shaped by a survey of the training rows: the numbers whose values it must see."""
        return None

    def surveyor(self, signature: Signature, rows: int) -> Callable[[int, Mapping[str, Shard]], Any] | None:
        """The task that surveys one worker's part of that many training rows, if the model needs that."""
        chosen = self.numbers_to_sample(signature)
        return None if chosen is None else partial(of_shard, chosen, signature.layout, rows)

    def surveyed(self, signature: Signature, survey: Any) -> Model:
        return self

    def unsurveyed(self) -> Model:
        """The model as the user gave it."""
        return self

    def settings(self) -> Mapping[str, object]:
        """What ``fitted.config`` shows of its own choices."""
        return {}

    # Hooks or listeners for the workers. What they hold of the user's model, they then hold of this bound one.
    def adopt(self, objects: Any) -> Any:
        return objects

    @abstractmethod
    def build(self, signature: Signature, *, gpu: int | None = None) -> Network:
        """A network that is ready for ``initialize`` or ``load``. ``gpu`` is the one that this worker was given."""

    def build_on_tables(self, signature: Signature, tables: Sequence[RowTable]) -> Network:
        """A linear model's network for scoring, whose weights are in a parameter server's table."""
        raise TypeError(f"{self!r} keeps no weights in row tables.")

    def own_optimizer(self) -> Optimizer | None:
        """One that came with the model, and takes the place of ``"auto"``."""
        return None

    def require_optimizer(self, optimizer: Optimizer | OptimizerOfModule) -> None:
        """Refuse an optimizer that cannot train this model. It is asked again once the model is bound."""
        if isinstance(optimizer, OptimizerOfModule):
            raise TypeError(f"A torch optimizer trains a TorchModel, and this is {self!r}. Use one such as st.Adam().")
        if optimizer.groups:
            raise ValueError(f"groups is for a module's parameters, and this is {self!r}. Leave it out.")

    def seeded(self, random: np.random.Generator) -> AbstractContextManager[None]:
        """Inside, any random numbers of the model's own library derive from that generator."""
        return nullcontext()

    def require_trainable(self) -> None:  # noqa: B027
        """Before a warm start."""

    def limit_threads(self, threads: int) -> AbstractContextManager[Any]:
        """Set the model's own limits, once NumPy's BLAS has been limited to that many threads."""
        return nullcontext()

    def stored(self) -> Any:
        """What ``save`` writes for this model."""
        return self


class OptimizerOfModule(ABC):
    """An optimizer of a module's own library, which becomes one of sparktrain's once the fit is planned."""

    @property
    @abstractmethod
    def code(self) -> object:
        """What the workers must be able to load of it."""

    @abstractmethod
    def for_fit(self, model: Model, steps_per_epoch: int, epochs: int, *, is_averaged: bool) -> Optimizer:
        """Return it for that bound model. ``is_averaged`` says whether the workers will average its state."""


def named_views(flat: Any, shapes: Shapes) -> dict[str, Any]:
    views, start = {}, 0
    for name, shape in shapes.items():
        views[name] = flat[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)
    return views
