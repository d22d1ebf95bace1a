"""The settings of the networks for tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sparktrain import checks
from sparktrain.checks import Auto
from sparktrain.data.columns.base import IdNeeds
from sparktrain.data.encoding.schema import Needs
from sparktrain.data.shards.survey import Survey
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

    @property
    def needs(self) -> Needs:
        """Words weigh little, as a row has many and the network would soon know the row by them."""
        return super().needs._replace(ids=IdNeeds(min_count=2, most_flags=1000), token_weight=0.15)

    def rows_of_features(self, change: Change) -> tuple[str, np.ndarray]:
        return "flag_embeddings", change.flag_origins

    def carry(self, named: dict[str, np.ndarray], earlier: _Tabular, change: Change) -> None:
        assert earlier.architecture and self.architecture
        growth.carry(named, earlier.architecture, self.architecture, change)

    def grown(self, signature: Signature, change: Change, survey: Survey) -> Model:
        assert self.architecture is not None
        return replace(self, architecture=growth.grown(self.architecture, signature, change, survey))

    def numbers_to_sample(self, signature: Signature) -> np.ndarray:
        return embedded_numbers(signature.layout.spans)

    def surveyed(self, signature: Signature, survey: Survey) -> Model:
        given: dict[str, Any] = {
            name: getattr(self, name) for name in _SIZES if not checks.is_auto(getattr(self, name))
        }
        return replace(self, architecture=replace(Architecture.of(signature, survey), **given))

    def unsurveyed(self) -> Model:
        return replace(self, architecture=None)

    def settings(self) -> Mapping[str, object]:
        return {**{name: getattr(self.architecture, name) for name in _SIZES}, "dropout": self.dropout}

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
        ensemble_size: How many members predict together. They share most weights, but each adds to a step's work.
        dropout: The share of hidden units left out in training. By default it follows the table's size and noise.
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
