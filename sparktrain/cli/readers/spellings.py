"""Categories that are spelled in more than one way."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain import checks
from sparktrain.cli.messages import say
from sparktrain.data.limits import MAX_CATEGORIES
from sparktrain.spark.frames import column


def commonest(frame: DataFrame, names: Sequence[str]) -> dict[str, list[str]]:
    """Each column's values, the commonest first. The rarest are left out where there are too many for categories."""
    seen = defaultdict(list)
    if names:
        values = frame.select(F.posexplode(F.array(*map(column, names))).alias("at", "value")).dropna()
        counts = values.groupBy("at", "value").count().orderBy(F.desc("count"), "value")
        for at, value, _ in counts.take(2 * MAX_CATEGORIES * len(names)):
            seen[names[at]].append(value)
    return dict(seen)


def unified(frame: DataFrame, known: Mapping[str, Sequence[str] | None], shown: str) -> DataFrame:
    """Values that are spelled nearly alike become the commonest of them, or the model's own, and the user is told.

    ``known`` has the model's values for each column, if there is a model.
    """
    for name, own in commonest(frame, list(known)).items():
        if len(own) > MAX_CATEGORIES:  # They are ids, whose letter case may matter.
            continue
        models = known[name]
        usual = {_plain(value): value for value in reversed(own if models is None else models)}
        exact = set(usual.values() if models is None else models)
        changes = {each: usual[_plain(each)] for each in own if each not in exact and _plain(each) in usual}
        if changes:
            old, new = (checks.listing(list(each), 3) for each in (changes, changes.values()))
            say(f"{shown}: reading {old} as {new} in column {name!r} (--keep-case keeps them apart)")
            lookup = F.create_map(*(F.lit(each) for pair in changes.items() for each in pair))
            frame = frame.withColumn(name, F.coalesce(F.try_element_at(lookup, column(name)), column(name)))
    return frame


def _plain(value: str) -> str:
    """Without letter case, a final full stop, or Unicode's other ways to write the same letter."""
    return unicodedata.normalize("NFKC", value).casefold().removesuffix(".")
