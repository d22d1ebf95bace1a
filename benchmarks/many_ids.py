"""A matrix factorization of 30 million ratings by 10 million users, whose ids are strings."""

from __future__ import annotations

import resource
import tempfile
from typing import Any

from common import MB, peak_memory, race, report, start_spark

import sparktrain as st
from sparktrain.spark.session.classic import ClassicCluster

ROWS, USERS, ITEMS = 30_000_000, 10_000_000, 100_000


class Returned(st.TrainingListener):
    def __init__(self) -> None:
        self.rows: list[int] = []

    def on_result(self, result: st.ParameterAveragingTrainingResult) -> None:
        self.rows.append(sum(len(part.keys) for each in result.row_changes.values() for part in each.parts))


def watch_broadcasts() -> list[int]:
    """The bytes of each broadcast of rows."""
    sizes, share = [], ClassicCluster.share

    def watched(cluster: ClassicCluster, value: Any) -> Any:
        if isinstance(value, list):
            sizes.append(sum(each.values.nbytes + 2 * each.keys.nbytes for each in value))
        return share(cluster, value)

    ClassicCluster.share = watched  # type: ignore[method-assign]
    return sizes


def main(folder: str) -> None:
    spark, returned, sent = start_spark("1500m"), Returned(), watch_broadcasts()
    ids = spark.range(ROWS, numPartitions=8).selectExpr(f"id % {USERS} as u", f"pmod(xxhash64(id), {ITEMS}) as i")
    columns = "concat('user-', u) as user", "concat('item-', i) as item", "1 + u % 3 + i % 2 * 2 as label"
    ids.selectExpr(*columns).write.parquet(f"{folder}/rows")
    rows, found = spark.read.parquet(f"{folder}/rows"), {}
    master, some = st.ParameterAveragingTrainingMaster(listeners=[returned], progress=False), rows.sample(0.02, seed=0)
    with peak_memory() as peaks:
        steps = {
            "fit": lambda: found.update(model=master.fit(st.MatrixFactorization(), rows)),
            "save": lambda: found.pop("model").save(f"{folder}/model"),
            "load": lambda: found.update(model=st.load(f"{folder}/model")),
            "score": lambda: found["model"].transform(some).selectExpr("sqrt(avg(pow(prediction - label, 2)))").first(),
        }
        (rmse,) = race(steps, repeats=1)[1]["score"]
    peaks["driver"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Sampling misses a short peak.
    fitted, driver = found["model"], (peaks["driver"] + peaks["JVMs"]) / MB
    print(fitted.stats)
    touched = 2 * max(each["examples"] for each in fitted.rounds)
    print({name: f"{size / MB:,.0f} MB" for name, size in peaks.items()}, fitted, f"{len(fitted.rounds)} rounds")
    print(f"Broadcast: {sent[0] / MB:,.0f} MB at first, and then at most {max(sent[1:]) / MB:,.0f} MB a round.")
    report(
        {
            f"all users have a row ({len(fitted.signature.ids[0].counts) - 1:,})": len(fitted.embeddings("user"))
            == USERS,
            f"the driver's Python and JVM stay under 6 GB ({driver:,.0f} MB)": driver < 6 * 1024,
            f"the loaded model has half the error of the mean, which is 1.29 ({rmse:.2f})": rmse < 0.645,
            f"a round returns no more rows than it touched ({max(returned.rows):,})": max(returned.rows) <= touched,
            "only the first round sends the whole tables": max(sent[1:]) < sent[0],
        }
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
