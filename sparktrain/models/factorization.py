"""Matrix factorization: a vector and a bias for each user and each item, in two row tables."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np

from sparktrain import checks
from sparktrain.checks import Auto
from sparktrain.data.batch import Batch
from sparktrain.data.columns.base import IdNeeds
from sparktrain.data.dataset import DataSet, Matrix, Rows
from sparktrain.data.encoding.schema import Needs
from sparktrain.data.heads.losses.base import Loss
from sparktrain.data.heads.no_labels import NoLabels
from sparktrain.data.indexing import add_rows
from sparktrain.data.symbolic import Array, take
from sparktrain.data.vocabulary import UNKNOWN
from sparktrain.models.base import Model, Network
from sparktrain.models.change import Change
from sparktrain.models.layers import NoiseFollowingNetwork
from sparktrain.models.negatives import Negatives, single_ids
from sparktrain.models.recipe import Budget, Recipe, clamp, two_digits
from sparktrain.models.signature import Signature
from sparktrain.optim.base import Optimizer
from sparktrain.optim.rows import RowAdaGrad, RowGradient
from sparktrain.optim.sgd import SGD
from sparktrain.randomness import generator
from sparktrain.serialization import storable

_FORGETTING = 0.05  # Over its count, the chance that training takes an id for an unknown one.
_BIAS_DAMPING = 0.1  # For pairs. The bias's gradient would fill a row's sum of squares, and so hold back its vector.
_STEPS_IN_AN_EPOCH, _SMALLEST_BATCH, _FEWEST_EPOCHS, _MOST_EPOCHS = 50, 32, 3, 20
_LARGEST_BATCH, _EPOCHS_OF_ONE_ROW = {False: 4096, True: 1024}, {False: 150, True: 225}  # By whether rows are pairs.
_RATE_OF_RATINGS, _RATE_OF_PAIRS = 0.15, 0.5


class FactorizationRecipe(Recipe):
    def batch_size(self) -> int:
        """Its rows hardly share weights, so large minibatches lose little."""
        return self.batch_for(_STEPS_IN_AN_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH[self.model.implicit])

    def epochs(self, steps_per_epoch: int, batch_size: int) -> int:
        return clamp(_EPOCHS_OF_ONE_ROW[self.model.implicit] / self.sizes.rows**0.25, _FEWEST_EPOCHS, _MOST_EPOCHS)

    def drifting_workers(self) -> int:
        """Pairs gain from short rounds even on two workers."""
        workers = self.sizes.workers
        return max(workers, 6) if self.model.implicit and workers > 1 else workers

    def outer_optimizer(self, budget: Budget) -> Optimizer:
        return SGD(learning_rate=1.0)

    def row_optimizer(self) -> RowAdaGrad:
        """Merging divides a row's change by the root of its workers, and the rate for ratings makes up most of that."""
        for_ratings = two_digits(_RATE_OF_RATINGS * clamp(self.sizes.workers // 2, 1, 10) ** 0.45)
        return RowAdaGrad(learning_rate=_RATE_OF_PAIRS if self.model.implicit else for_ratings, prior=1.0, decays=True)


@storable
@dataclass(frozen=True, kw_only=True)
class MatrixFactorization(Model):
    """Scores a user and an item by the product of their vectors plus their biases. Pass ``features=[user, item]``.

    Args:
        rank: The length of the vectors. By default it follows how many rows an id has.
        implicit: The rows are pairs that happened, with no rating: pass ``label=None``. Each is told apart from
            sampled items.
        l2: The penalty on the squares of a row's two vectors and biases. For ratings it follows their noise by default.
        negatives: For implicit pairs, how many items a minibatch samples.
        min_count: An id in fewer training rows shares the unknown row.

    Example:
        >>> rows = {"user": ["Al", "Al", "Bo", "Bo"] * 50, "film": ["Alien", "Up"] * 100, "stars": [5, 1, 1, 5] * 50}
        >>> wrapper = st.ParallelWrapper(num_workers=2, seed=0)
        >>> fitted = wrapper.fit(st.MatrixFactorization(rank=2), rows, features=["user", "film"], label="stars")
        >>> fitted.predict({"user": ["Al", "Bo"], "film": ["Up", "Up"]}).round().tolist()
        [1.0, 5.0]
    """

    rank: int | Auto = "auto"
    implicit: bool = False
    l2: float | Auto = "auto"
    negatives: int = 256
    min_count: int = 1

    recipe = FactorizationRecipe

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", checks.whole_number("rank", self.rank, most=4096, auto=True))
        checks.flag("implicit", self.implicit)
        if not checks.is_auto(self.l2):
            object.__setattr__(self, "l2", checks.number('l2, unless it is "auto",', self.l2))
        for name in ("negatives", "min_count"):
            object.__setattr__(self, name, checks.whole_number(name, getattr(self, name)))

    @property
    def task(self) -> str:
        return NoLabels.task if self.implicit else "regression"

    @property
    def needs(self) -> Needs:
        return Needs(self.task, ids=IdNeeds(self.min_count, is_pair=True))

    def bind(self, signature: Signature, sample: Rows, seed: int) -> MatrixFactorization:
        """Pairs want longer vectors than ratings. Very many ids get shorter ones, to keep the tables near 256 MB."""
        if signature.outputs != 1:
            raise ValueError("MatrixFactorization predicts one rating. Pass label= one column of numbers.")
        if self.rank != "auto":
            return self
        ids, rows = sum(len(column.counts) for column in signature.ids), signature.ids[0].counts.sum(dtype=float)
        wanted = min(8 * rows / ids, 256) if self.implicit else min(2 * rows / ids, 32)
        return replace(self, rank=2 ** math.ceil(math.log2(max(min(wanted, 2**25 / ids), 8))))

    def rows_of_features(self, change: Change) -> None:
        return None

    def settings(self) -> Mapping[str, object]:
        return {"rank": self.rank, "l2": self.l2}

    def build(self, signature: Signature, *, gpu: int | None = None) -> Network:
        if self.rank == "auto":
            raise ValueError("MatrixFactorization takes its rank from the training rows. Fit it first.")
        if self.implicit:
            return PairsNetwork(signature, self.rank, 0.11 if self.l2 == "auto" else self.l2, self.negatives)
        return RatingsNetwork(signature, self.rank, None if self.l2 == "auto" else self.l2)


class RatingsNetwork(NoiseFollowingNetwork):
    """A table's row is the vector and then the bias. The one dense parameter is the overall bias.

    The one buffer is the noise: the recent squared error of the scaled ratings. With no ``l2``, the penalty follows.
    """

    def __init__(self, signature: Signature, rank: int, l2: float | None) -> None:
        self._layout, self._head, self._ids, self._rank, self._l2 = (
            signature.layout,
            signature.head,
            signature.ids,
            rank,
            l2,
        )
        self._flat, self._noise = np.zeros(1, np.float32), np.ones(1, np.float32)
        self.named_parameters = MappingProxyType({"overall bias": self._flat})

    @property
    def _loss(self) -> Loss:  # type: ignore[override]
        return self._head.loss

    def initialize(self, random: np.random.Generator) -> None:
        """The targets are centred, so the overall bias starts at zero."""

    def first_tables(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        tables = {}
        for ids in self._ids:
            tables[ids.column] = values = random.random((len(ids.counts), self._rank + 1), np.float32)
            values -= 0.5
            values *= max(0.1, 0.56 / math.sqrt(self._rank))  # A short vector that starts too small stays at zero.
            values[:, -1] = 0
        return tables

    @property
    def tables(self) -> list[np.ndarray]:
        return [self.named_parameters[ids.column] for ids in self._ids]

    def _keys(self, features: Batch | Matrix, random: np.random.Generator | None = None) -> list[Array]:
        """The users' rows, and the items'. In training, an id is forgotten by chance, so that "unknown" is learned."""
        keys = [single_ids(ids) for ids in Batch.of(features, self._layout).ids]
        if random is None:
            return keys
        chances = [
            random.random(len(own), np.float32) * ids.counts.take(own) for own, ids in zip(keys, self._ids, strict=True)
        ]
        return [np.where(chance < _FORGETTING, UNKNOWN, own) for own, chance in zip(keys, chances, strict=True)]

    def _rows(self, keys: list[Array]) -> list[Array]:
        return [take(table, own) for table, own in zip(self.tables, keys, strict=True)]

    def _scores(self, users: Array, items: Array) -> Array:
        return np.einsum("ij,ij->i", users[:, :-1], items[:, :-1]) + users[:, -1] + items[:, -1] + self._flat

    def forward(self, features: Batch | Matrix) -> Array:
        return self._scores(*self._rows(self._keys(features)))[:, None]

    def loss_and_gradient(self, minibatch: DataSet) -> tuple[float, np.ndarray]:
        keys, shares = self._keys(minibatch.features, self.random), _shares(minibatch)
        users, items = self._rows(keys)
        losses, delta = self._loss((scores := self._scores(users, items))[:, None], minibatch.labels)
        delta = (delta[:, 0] * shares).astype(users.dtype, copy=False)
        users[:, -1] = items[:, -1] = 1  # Each is now the score's gradient by the other's row.
        self.row_gradients = {
            ids.column: self._gradient(side, keys[side], other, delta, shares)
            for side, (ids, other) in enumerate(zip(self._ids, (items, users), strict=True))
        }
        if math.isfinite(error := float(np.square(scores - minibatch.labels[:, 0]) @ shares)):
            self._note_noise(min(error, 1))
        return float(losses @ shares), delta.sum(keepdims=True)

    def _gradient(
        self, side: int, keys: np.ndarray, rows: np.ndarray, weights: np.ndarray, shares: np.ndarray
    ) -> RowGradient:
        """The weighted sum of ``rows`` by key, plus the penalty's gradient for each key's share of the minibatch."""
        gradient, places = RowGradient.of(keys, rows, np.arange(len(keys)), weights)
        l2 = max(0.2 * float(self._noise[0]), 0.02) if self._l2 is None else self._l2
        penalties = (np.bincount(places, shares) * l2).astype(rows.dtype)
        add_rows(gradient.rows, np.arange(len(penalties)), self.tables[side], gradient.keys, penalties)
        return gradient


class PairsNetwork(RatingsNetwork):
    """A softmax over all items, estimated from a sample that a minibatch's rows share. A user's bias plays no part."""

    def __init__(self, signature: Signature, rank: int, l2: float, negatives: int) -> None:
        super().__init__(signature, rank, l2)
        self._negatives = Negatives(self._ids[1].counts, negatives)

    def first_tables(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        """An item's bias starts at its popularity."""
        tables, items = super().first_tables(random), self._ids[1]
        rows = items.counts
        if items.weights is not None and items.weights.any():
            rows = items.weights * (rows.mean() / items.weights.mean())
        tables[items.column][:, -1] = np.log((rows + 1) / (items.counts.mean() + 1))
        return tables

    def _softmax(
        self, users: np.ndarray, items: np.ndarray, own: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each row's loss and its own item's probability. Then the sampled keys, their rows and probabilities."""
        drawn, expected = self._negatives.with_repeats(random)
        others = self.tables[1].take(drawn, axis=0)
        corrected = others.copy()
        corrected[:, -1] -= np.log(expected)
        users[:, -1] = 1
        logits, positives = users @ corrected.T, np.einsum("ij,ij->i", users, items)
        logits[own[:, None] == drawn] = -np.inf
        largest = np.maximum(logits.max(axis=1), positives)
        logits -= largest[:, None]
        np.exp(logits, out=logits)
        of_own = np.exp(positives - largest)
        totals = logits.sum(axis=1) + of_own
        logits /= totals[:, None]
        return np.log(totals) + largest - positives, of_own / totals, drawn, others, logits

    def score(self, rows: DataSet) -> tuple[np.ndarray, float]:
        users, items = self._rows(keys := self._keys(rows.features))
        scores, losses = self._scores(users, items), self._softmax(users, items, keys[1], generator(0, "negatives"))[0]
        return scores[:, None], float(losses @ _shares(rows).astype(np.float64)) * len(rows)

    def loss_and_gradient(self, minibatch: DataSet) -> tuple[float, np.ndarray]:
        keys, shares = self._keys(minibatch.features, self.random), _shares(minibatch)
        users, items = self._rows(keys)
        losses, of_own, drawn, others, of_others = self._softmax(users, items, keys[1], self.random)
        by_users = of_others @ others + (of_own - 1)[:, None] * items
        by_users[:, -1] = 0
        by_items = np.vstack([users, of_others.T @ (users * shares[:, None])])
        weights = np.concatenate([(of_own - 1) * shares, np.ones(len(drawn), shares.dtype)])
        self.row_gradients = {
            self._ids[0].column: self._gradient(0, keys[0], by_users, shares, shares),
            self._ids[1].column: self._gradient(
                1, np.concatenate([keys[1], drawn]), by_items, weights, np.pad(shares, (0, len(drawn)))
            ),
        }
        self.row_gradients[self._ids[1].column].rows[:, -1] *= _BIAS_DAMPING
        return float(losses @ shares), np.zeros_like(self._flat)


def _shares(rows: DataSet) -> np.ndarray:
    """Each row's part in the mean loss."""
    return (np.ones(len(rows)) if rows.weights is None else rows.weights).astype(np.float32) / np.float32(len(rows))
