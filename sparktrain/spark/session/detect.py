"""Which kind of session a frame has. Each kind's code imports what only that kind of client has."""

from __future__ import annotations

from pyspark.sql import DataFrame

from sparktrain.spark.session.cluster import Cluster, is_connect


def cluster_of(frame: DataFrame) -> Cluster:
    if is_connect(frame):
        from sparktrain.spark.session.connect import ConnectCluster

        return ConnectCluster(frame.sparkSession)
    from sparktrain.spark.session.classic import ClassicCluster

    return ClassicCluster(frame.sparkSession)
