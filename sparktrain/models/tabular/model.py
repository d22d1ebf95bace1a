"""The settings of the networks for tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from sparktrain import checks
from sparktrain.checks import Auto
from sparktrain.data.columns.base import IdNeeds
from sparktrain.data.dataset import Rows
from sparktrain.data.encoding.schema import Needs
from sparktrain.data.heads.relevance import Relevance
from sparktrain.data.shards.survey import Survey
from sparktrain.errors import DataError
from sparktrain.models.base import Model, Network
from sparktrain.models.change import Change
from sparktrain.models.regression import Regression
from sparktrain.models.signature import Signature
from sparktrain.models.tabular import growth
from sparktrain.models.tabular.architecture import Architecture, embedded_numbers
from sparktrain.models.tabular.network import TabularNetwork
from sparktrain.models.tabular.recipe import TabularRecipe
from sparktrain.serialization import storable

_SIZES = ("hidden_layer_sizes", "embedding_size", "ensemble_size")


@dataclass(frozen=True, kw_only=True)
class _Tabular(Model):
    hidden_layer_sizes: Sequence[int] | Auto = "auto"
    embedding_size: int | Auto = "auto"
    ensemble_size: int | Auto = "auto"
    dropout: float | Auto = "auto"
    monotone: Mapping[str, int] | None = field(default=None, hash=False)
    architecture: Architecture | None = field(default=None, repr=False, compare=False)

    recipe = TabularRecipe

    def __post_init__(self) -> None:
        if not checks.is_auto(given := self.hidden_layer_sizes):
            wanted = '"auto" or a list of widths, such as [256, 128]'
            checks.instance("hidden_layer_sizes", given, Iterable, wanted)
            if isinstance(given, str) or not (given := tuple(given)):
                raise ValueError(f"hidden_layer_sizes must be {wanted}, but it is {self.hidden_layer_sizes!r}.")
            sizes = tuple(checks.whole_number("Each of hidden_layer_sizes", size) for size in given)
            object.__setattr__(self, "hidden_layer_sizes", sizes)
        for name in ("embedding_size", "ensemble_size"):
            object.__setattr__(self, name, checks.whole_number(name, getattr(self, name), auto=True))
        if not checks.is_auto(self.dropout):
            object.__setattr__(self, "dropout", checks.number('dropout, unless it is "auto",', self.dropout, "[0, 1)"))
        if self.monotone is not None:
            checks.instance("monotone", self.monotone, Mapping, 'a dict, such as {"debt": 1, "income": -1}')
            for name, direction in self.monotone.items():
                if not isinstance(name, str) or isinstance(direction, bool) or direction not in (1, -1, 0):
                    raise ValueError(
                        f"monotone has {name!r}: {direction!r}. Give a column's name 1 for a prediction that rises "
                        "with it, -1 for one that falls, or 0 for no constraint."
                    )
            object.__setattr__(self, "monotone", {name: int(sign) for name, sign in self.monotone.items()})

    @property
    def needs(self) -> Needs:
        """Words weigh little, as a row has many and the network would soon know the row by them."""
        ids = IdNeeds(min_count=2, most_flags=1000)
        return super().needs._replace(ids=ids, token_weight=0.15, monotone=self.monotone)

    def rows_of_features(self, change: Change) -> tuple[str, np.ndarray]:
        return "flag_embeddings", change.flag_origins

    def carry(self, named: dict[str, np.ndarray], earlier: _Tabular, change: Change) -> None:
        assert earlier.architecture and self.architecture
        growth.carry(named, earlier.architecture, self.architecture, change)

    def grown(self, signature: Signature, change: Change, survey: Survey) -> Model:
        assert self.architecture is not None
        return replace(self, architecture=growth.grown(self.architecture, signature, change, survey))

    def bind(self, signature: Signature, sample: Rows, seed: int) -> Model:
        if signature.classes > 2 and any(span.direction for span in signature.layout.spans):
            raise DataError(
                f"Label column {signature.head.columns[0]!r} has {signature.classes} classes, but monotone needs one "
                "prediction that can rise. Merge them into two or, if they have an order, number them for a "
                "TabularRegressor."
            )
        return self

    def numbers_to_sample(self, signature: Signature) -> np.ndarray:
        return embedded_numbers(signature.layout.spans)

    def surveyed(self, signature: Signature, survey: Survey) -> Model:
        given: dict[str, Any] = {
            name: getattr(self, name) for name in _SIZES if not checks.is_auto(getattr(self, name))
        }
        return replace(self, architecture=Architecture.of(signature, survey, given))

    def unsurveyed(self) -> Model:
        return replace(self, architecture=None)

    def settings(self) -> Mapping[str, object]:
        return {**{name: getattr(self.architecture, name) for name in _SIZES}, "dropout": self.dropout}

    def limit_threads(self, threads: int) -> AbstractContextManager[Any]:
        """Separate networks have many small products, for which BLAS's threads would mostly wait on each other."""
        has_several = self.architecture is not None and self.architecture.networks > 1
        return threadpool_limits(1, "blas") if has_several and threads > 1 else nullcontext()

    def build(self, signature: Signature, *, gpu: int | None = None, dtype: type = np.float32) -> Network:
        if self.architecture is None:
            raise ValueError(f"{type(self).__name__} takes its shape from the training rows. Fit it first.")
        return TabularNetwork(self.architecture, signature, None if self.dropout == "auto" else self.dropout, dtype)


@storable
class TabularClassifier(_Tabular):
    """The network for a table whose label is a class. It is meant to be used as it comes.

    Given no ``validation``, it holds out at most a tenth of the rows. A fit returns the epoch that scored best.

    Args:
        hidden_layer_sizes: The width of each hidden layer.
        embedding_size: The length of the vector that each number and each column of categories becomes.
        ensemble_size: How many members predict together. Each adds to a step's work.
        dropout: The share of hidden units left out in training. By default it follows the table's size and noise.
        monotone: For columns of numbers, by name: 1 if the prediction must never fall as the number rises, and -1 if
            it must never rise. For two classes, the prediction is the probability of the second.
        architecture: What a fit chose for the rows, which is how that is kept and saved. Leave it out.

    Example:
        >>> from sklearn.datasets import load_wine
        >>> table = load_wine(as_frame=True).frame
        >>> train, test = table[::2], table[1::2]
        >>> fitted = st.ParallelWrapper(num_workers=1, seed=0).fit(st.TabularClassifier(), train, label="target")
        >>> fitted.evaluate(test)["accuracy"] > 0.9
        True
    """

    task = "classification"
    ends_in_log_odds = True


@storable
@dataclass(frozen=True, kw_only=True)
class TabularRegressor(Regression, _Tabular):
    """The network for a table whose label is a number. It has ``TabularClassifier``'s options, and ``MLPRegressor``'s
    ``loss``, ``quantiles``, ``power`` and ``delta``.
    """


@storable
class TabularRanker(_Tabular):
    """The network for putting the rows of each query in order, the most relevant first.

    It has ``TabularClassifier``'s options. ``fit`` needs ``query``, and a label of relevance from 0 to 31. ``predict``
    gives scores that compare within a query, and ``evaluate`` gives the ``ndcg`` of each query's top ten.

    Example:
        >>> rows = {"search": [n // 4 for n in range(400)], "price": [1, 2, 3, 4] * 100, "label": [0, 1, 3, 2] * 100}
        >>> fitted = st.ParallelWrapper(num_workers=1, seed=0).fit(st.TabularRanker(), rows, query="search", epochs=5)
        >>> fitted.predict({"price": [1, 2, 3, 4]}).argsort().tolist()
        [0, 1, 3, 2]
    """

    task = Relevance.task
