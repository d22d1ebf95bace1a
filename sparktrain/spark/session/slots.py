"""A barrier stage needs a task slot for every worker at once. Spark takes ten minutes to say that it lacks them."""

from __future__ import annotations

import time
from dataclasses import dataclass

from sparktrain.errors import Advice, Message, TrainingError
from sparktrain.spark.session.cluster import Cluster, is_connect

_YOUNG_SECONDS = 20  # The executors of a session that has just started may still be on their way.


@dataclass(frozen=True)
class SlotRequirement:
    """``who`` needs the slots, and ``alternative`` does without."""

    who: str | Advice
    alternative: Advice

    def require(self, cluster: Cluster, workers: int, patience: float = 0) -> int:
        """Gives the slots that there are, after waiting that many seconds for enough of them."""
        if is_connect(cluster.session):
            raise self._refusal(
                "has the executors call this process, which Spark Connect does not allow", "use a classic session"
            )
        from sparktrain.spark import jvm

        context = cluster.session.sparkContext
        is_local = jvm.is_local(context)
        if jvm.is_set(context, "spark.dynamicAllocation.enabled") and not is_local:
            raise self._refusal(
                "keeps all workers up in one barrier stage, which Spark refuses under dynamic allocation",
                "start the session with spark.dynamicAllocation.enabled=false",
            )
        deadline = max(time.time() + patience, context.startTime / 1000 + _YOUNG_SECONDS)
        while (slots := jvm.task_slots(context)) < workers:
            if is_local or (time.time() > deadline and (slots or patience)):  # With none yet, any job would wait.
                raise self._refusal(
                    f"runs all workers at once, and so needs {workers} task slots, but the session has {slots}",
                    "lower num_workers (with repartition=False, the number of partitions)",
                )
            time.sleep(0.2)
        return slots

    def _refusal(self, cause: str, remedy: str) -> TrainingError:
        return TrainingError(Message(self.who, f" {cause}. Use ", self.alternative, f", or {remedy}."))
