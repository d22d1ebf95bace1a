# A standalone cluster and one training job: docker compose run --build --rm train
# DATA_DIR, DATA and LABEL choose your own file. docs/deploying.md has more.
name: sparktrain

x-spark: &spark
  build:
    context: .
    dockerfile: deploy/Dockerfile
  volumes:
    - ${DATA_DIR:-./examples}:/data:ro
    - checkpoints:/checkpoints
    - models:/models

x-worker: &worker
  <<: *spark
  command: >-
    /opt/spark/bin/spark-class org.apache.spark.deploy.worker.Worker
    --cores 1 --memory 1g --work-dir /tmp/work --webui-port 8081 spark://master:7077
  depends_on:
    master:
      condition: service_healthy
  restart: on-failure
  healthcheck:
    test: [CMD, python3, /opt/sparktrain/deploy/health.py, "8081"]
    interval: 5s
    retries: 24

services:
  master:
    <<: *spark
    hostname: master
    command: >-
      /opt/spark/bin/spark-class org.apache.spark.deploy.master.Master
      --host master --port 7077 --webui-port 8080
    ports:
      - 127.0.0.1:8080:8080
    healthcheck:
      test: [CMD, python3, /opt/sparktrain/deploy/health.py, "8080"]
      interval: 5s
      retries: 24

  worker-1: *worker
  worker-2: *worker

  train:
    <<: *spark
    command: >-
      /opt/spark/bin/spark-submit --master spark://master:7077
      --properties-file /opt/sparktrain/conf/spark-defaults.conf --load-spark-defaults
      --driver-java-options -Dlog4j2.configurationFile=/opt/sparktrain/conf/log4j2.properties
      /opt/sparktrain/deploy/job.py train "/data/${DATA:-homes.csv}" --label "${LABEL:-price}"
      --config /opt/sparktrain/conf/jobs/small-table.json
      --checkpoint-dir /checkpoints/job --resume --out /models/model --overwrite
    ports:
      - 127.0.0.1:4040:4040
    depends_on:
      worker-1:
        condition: service_healthy
      worker-2:
        condition: service_healthy

volumes:
  checkpoints:
  models:
