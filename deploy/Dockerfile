# Apache's image, with sparktrain and its libraries. pyspark is the image's own.
FROM apache/spark:4.0.1-scala2.13-java17-python3-ubuntu
USER root
COPY pyproject.toml README.md LICENSE pytest_sparktrain.py /opt/sparktrain/
COPY sparktrain /opt/sparktrain/sparktrain
RUN python3 -m pip install --no-cache-dir --upgrade pip \
    && python3 -m pip install --no-cache-dir "/opt/sparktrain[plot]" \
    && install -d -o spark -g spark /checkpoints /models
COPY conf /opt/sparktrain/conf
COPY deploy /opt/sparktrain/deploy
USER spark
