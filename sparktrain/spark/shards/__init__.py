"""From a DataFrame to shards on the executors, and jobs that run where the shards are."""
