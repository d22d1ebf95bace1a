"""The RDD operations that PySpark does not offer in Python. They keep bulk bytes from being pickled or copied."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from pyspark import RDD, SparkContext
from pyspark.serializers import NoOpSerializer
from pyspark.sql import DataFrame


def _jvm(context: SparkContext) -> Any:
    return context._jvm


def binary_rdd(frame: DataFrame) -> RDD[bytes]:
    """The values of a frame's one binary column. ``frame.rdd`` would pickle each of them inside a row."""
    context = frame.sparkSession.sparkContext
    values = getattr(frame._jdf, "as")(_jvm(context).org.apache.spark.sql.Encoders.BINARY())
    return RDD(values.javaRDD(), context, NoOpSerializer())


def address(partition: int) -> bytes:
    """The record that sends the next one to that partition of ``shuffle``."""
    return struct.pack("!q", partition)


def shuffle(records: RDD[bytes], partitions: int) -> RDD[bytes]:
    """Shuffle records that alternate between an ``address`` and a value, without a trip through Python."""
    jvm = _jvm(records.context)
    pairs = jvm.PairwiseRDD(records._jrdd.rdd()).asJavaPairRDD().partitionBy(jvm.PythonPartitioner(partitions, 0))
    return RDD(jvm.PythonRDD.valueOfPair(pairs), records.context, NoOpSerializer())


def only(rdd: RDD[Any], partitions: Sequence[int]) -> RDD[Any]:
    """Those partitions, in rising order and numbered from 0. No task runs for the others."""
    jvm = _jvm(rdd.context)
    wanted = jvm.PythonUtils.toSeq(list(partitions)).toSet()  # A Scala set is also the predicate of its members.
    pruned = jvm.org.apache.spark.rdd.PartitionPruningRDD.create(rdd._jrdd.rdd(), wanted)
    return RDD(pruned.toJavaRDD(), rdd.context, rdd._jrdd_deserializer)


def delete_shuffle(shuffled: RDD[bytes]) -> None:
    """Delete the files of a ``shuffle``. ``cleanShuffleDependencies`` would also delete those of the user's query."""
    shuffle_id = shuffled._jrdd.rdd().dependencies().head().rdd().dependencies().head().shuffleId()
    cleaner = shuffled.context._jsc.sc().cleaner()
    if cleaner.isDefined():
        cleaner.get().doCleanupShuffle(shuffle_id, True)
