"""Replicas on the threads and GPUs of one machine, with no Spark."""
