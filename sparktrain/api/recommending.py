"""The methods of a fitted model that recommend, here or on Spark."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sparktrain.data.encoding.local_tables import is_spark_frame
from sparktrain.inference.recommending import local
from sparktrain.inference.recommending.base import Recommender
from sparktrain.inference.recommending.kinds import ByHistory, Similar, kind_for
from sparktrain.inference.trained_model import TrainedModel


class RecommendingModel(TrainedModel):
    """The part of ``FittedModel`` that only a recommender can use."""

    def recommend(
        self, users: Any = None, k: int = 10, *, history: Any = None, exclude: Any = None, items: Any = None
    ) -> Any:
        """A recommender's ``k`` best items for each user: a frame of user, item, ``rank`` and ``score``.

        Unless the model has ratings, a user of whom nothing is known gets the popular items.

        Args:
            users: A Spark DataFrame with the users' column. A local table, a list of ids or one id gives pandas. By
                default, they are all those in ``history``.
            history: For a ``HistoryRecommender``, the users' events. Or one visitor's list of items, earliest first.
            exclude: Pairs of a user and an item that are not to be recommended, such as the history. Or that visitor's
                list of them.
            items: The only ones to recommend, as a frame or a list. With their describing columns, they may be new.
        """
        recommender = self._recommender(k, items)
        if history is not None and not local.is_table(history):
            import pandas as pd

            if not isinstance(recommender, ByHistory):
                raise ValueError(f"history is for a HistoryRecommender, and this is {self.model!r}. Leave it out.")
            if users is not None or local.is_table(exclude):
                raise ValueError("history is one visitor's list of items. Leave users out, and pass exclude as a list.")
            return pd.DataFrame(
                recommender.for_visitor(local.listed(history), exclude if exclude is None else local.listed(exclude))
            )
        if users is None and history is None:
            raise ValueError("recommend needs users or, for a HistoryRecommender, their history. Pass those.")
        if not _are_on_spark(users, history, exclude):
            return local.recommend(recommender, users, history, exclude).to_pandas()
        from sparktrain.spark import recommending

        return recommending.recommend(recommender, users, history, exclude)

    def similar_items(self, items: Any, k: int = 10) -> Any:
        """For each of a recommender's ``items``, the ``k`` others whose vectors have the largest cosine with its own.

        The frame has the item, the other under the same name with ``similar_`` before it, ``rank`` and ``score``. It is
        Spark's for a Spark DataFrame, and pandas for a local table, a list of ids or one id.
        """
        kind_for(self.predictor)  # It refuses any other model.
        if not is_spark_frame(items):
            return local.recommend(Similar(self.predictor, k), items, None, None).to_pandas()
        from sparktrain.spark import recommending

        return recommending.recommend(Similar(self.predictor, k), items, None, None)

    def evaluate_ranking(
        self, test: Any, k: int = 10, *, history: Any = None, exclude: Any = None, items: Any = None
    ) -> dict[str, float]:
        """The ``ndcg``, ``recall`` and ``map`` of ``recommend``, as means over the ``users`` in ``test``."""
        recommender = self._recommender(k, items)
        if not _are_on_spark(test, history, exclude):
            return local.evaluate(recommender, test, history, exclude)
        from sparktrain.spark import recommending

        return recommending.evaluate(recommender, test, history, exclude)

    def _recommender(self, k: int, items: Any) -> Recommender:
        recommender = kind_for(self.predictor)(self.predictor, k)
        if items is None:
            return recommender
        item, descriptions = recommender.item.column, self.encoder.feature_columns[1:] if self.encoder.events else []
        if not is_spark_frame(items):
            return replace(recommender, items=local.ids_table("items", items, item, descriptions))
        from sparktrain.spark import recommending

        return replace(recommender, items=recommending.collected(items, item, descriptions))


def _are_on_spark(*tables: object) -> bool:
    places = {is_spark_frame(table) for table in tables if table is not None}
    if len(places) > 1:
        raise TypeError(
            "Only some of the users, history and exclude are Spark DataFrames. Make them all so with "
            "spark.createDataFrame, or filter them to these users and call toPandas."
        )
    return True in places
