PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pyproject.toml's lowest versions of the dependencies and of the extras, as exact pins.
LOWEST = $(shell sed -n '/^dependencies = /,/^demo = /p' pyproject.toml | grep -o '[a-z][a-z-]*>=[0-9.]*' | tr '>' '=')
# The test files that use a marker. Collecting the others would import torch, MLflow and more for nothing.
marked = $(sort $(shell grep -rl 'mark\.$(1)' tests --include='test_*.py'))

.PHONY: demo test lint reference test-spark test-cluster test-ecosystem test-gpu test-install test-realdata test-spark35 bench bench-tuning bench-allreduce bench-scaling bench-tables bench-defaults bench-cnn bench-threads bench-gpu bench-search bench-workers bench-long bench-streaming bench-exchanges bench-clicks bench-connect bench-recommending bench-embeddings bench-many_ids bench-trees bench-serving bench-elephas bench-links bench-future bench-text bench-large bench-floors bench-risk bench-ranking bench-histories bench-fine_tuning java

demo: java $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: java $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not (spark or cluster or ecosystem or install or realdata)"

test-spark: java $(VENV)/.dev
	$(BIN)/pytest -q -m spark

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: $(VENV)/.dev
	$(BIN)/python docs/make_reference.py > docs/reference.md

test-cluster test-ecosystem test-install test-realdata: test-%: java $(VENV)/.dev
	$(BIN)/pytest -q -m $* $(call marked,$*)

test test-spark test-cluster test-ecosystem test-realdata: $(VENV)/classes.jsa

# The classes that a fit loads, parsed once. Each of the tests' dozens of JVMs then starts in half the time.
$(VENV)/classes.jsa: $(VENV)/.dev | java
	PATH="$(abspath $(BIN)):$$PATH" SPARK_SUBMIT_OPTS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:ArchiveClassesAtExit=$@.new -Xlog:disable" \
		spark-submit --conf spark.ui.enabled=false examples/digits.py >$@.log 2>&1
	mv -f $@.new $@

# The lowest version of Spark and of each library that pyproject.toml allows. They need Python 3.10 or 3.11.
OF_EXTRAS = tests/pytorch/test_torch_model.py tests/pytorch/test_keras.py tests/serving/test_modules.py tests/models/test_extending.py tests/report tests/ecosystem/test_tracking.py
# These need JAX, a Keras that takes a function as a regularizer, and a torch that can export Keras's layers.
NEED_NEWER = another_backend or share_a_name or keras_model_starts_after
test-spark35: java .venv-spark35/.ready
	.venv-spark35/bin/pytest -q -m "not any_spark and not cluster" -k "not (network_for_tables or ctrl_c or $(NEED_NEWER))" tests/kernels/test_against_numpy.py tests/inference/test_explaining.py::test_on_spark_a_sorted_frame_gives_what_local_rows_give tests/ids/test_recommending.py::test_spark_gives_the_local_recommendations_and_mllibs_metrics tests/ids/test_recommending.py::test_the_estimator_stands_where_als_does tests/spark/test_arrow_rdd.py tests/ids/test_row_tables.py::test_the_tree_allreduce_threads_and_numpy_give_one_model_and_leave_nothing tests/spark/test_parameter_server.py::test_it_reproduces_flinks_published_weights tests/ml/test_estimators.py tests/spark/test_master.py tests/spark/test_ordering.py tests/spark/test_scoring.py tests/spark/test_tables.py tests/cli/test_reading.py $(OF_EXTRAS)

# These two take $(PYTHON) with the torch that it has. They install nothing, and need no Java, network or data.
test-gpu:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('This needs a GPU and a CUDA build of torch.')"
	$(PYTHON) -m pytest -q -rs tests/gpu

bench-gpu:
	PYTHONPATH=".:$$PYTHONPATH" $(PYTHON) benchmarks/gpu.py

bench: java $(VENV)/.dev
	$(BIN)/python benchmarks/main_job.py

bench-tuning bench-allreduce bench-scaling bench-tables bench-defaults bench-cnn bench-threads bench-search bench-workers bench-long bench-streaming bench-exchanges bench-clicks bench-connect bench-recommending bench-embeddings bench-many_ids bench-links bench-floors bench-histories bench-fine_tuning: bench-%: java $(VENV)/.dev
	$(BIN)/python benchmarks/$*.py

bench-trees bench-serving bench-text bench-large bench-future bench-risk bench-ranking: bench-%: java $(VENV)/.trees
	$(BIN)/python benchmarks/$*.py

bench-elephas: java $(VENV)/.dev .venv-elephas/.ready
	$(BIN)/python benchmarks/keras_race.py .venv-elephas/bin/python

.venv-elephas/.ready:
	$(PYTHON) -m venv .venv-elephas
	.venv-elephas/bin/pip install -q elephas "pyarrow<21"
	touch $@

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 || { echo "Spark needs Java 17 or 21: run 'sudo apt-get install default-jre-headless' or 'brew install openjdk@17'."; exit 1; }

$(VENV)/.demo $(VENV)/.dev $(VENV)/.trees: $(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

# The caps are for the old MLflow and onnxscript, which fail with later versions of their own dependencies.
.venv-spark35/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-spark35
	.venv-spark35/bin/pip install -q --no-compile $(LOWEST) "onnx-ir<0.1.2" onnxruntime==1.18.0 setuptools alembic "sqlalchemy<2.1" "fastapi<0.120" scikit-learn psutil pytest pytest-timeout
	.venv-spark35/bin/pip install -q --no-compile -e . $(LOWEST)
	touch $@
