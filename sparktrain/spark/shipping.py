"""Gets sparktrain and the user's code to the executors, and proves that they can run it before any data is read."""

from __future__ import annotations

import hashlib
import inspect
import os
import pickle
import sys
import sysconfig
import threading
import zipfile
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import resources
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import threadpoolctl
from pyspark import SparkContext, cloudpickle

from sparktrain.errors import TrainingError

_LIBRARIES = ("numpy", "scipy", "pyarrow", "pandas")
_lock = threading.Lock()  # Two fits may share a session, and cloudpickle's list of by-value modules is global.


def ship_package(context: SparkContext) -> None:
    """Give every executor, present or future, the driver's own sparktrain. It is sent once for each context."""
    if str(context.master).startswith("local") and "PYSPARK_PYTHON" not in os.environ:
        context.pythonExec = sys.executable  # Spark would start the first python3 on the PATH, whatever it holds.
    sources, name = _sources()
    with _lock:
        if name not in (context._python_includes or []):
            path = Path(context._temp_dir, name)
            with zipfile.ZipFile(path, "w") as archive:
                for member, text in sources.items():
                    archive.writestr(member, text)
            context.addPyFile(str(path))


@cache
def _sources() -> tuple[dict[str, bytes], str]:
    def walk(folder: Any, prefix: str) -> Iterator[tuple[str, bytes]]:
        for entry in folder.iterdir():
            if entry.is_dir():
                yield from walk(entry, f"{prefix}{entry.name}/")
            elif entry.name.endswith(".py"):
                yield prefix + entry.name, entry.read_bytes()

    sources = dict(sorted(walk(resources.files("sparktrain"), "sparktrain/")))
    sources["threadpoolctl.py"] = inspect.getsource(threadpoolctl).encode()  # One file, and rare on clusters.
    return sources, f"sparktrain-{hashlib.sha256(b''.join(sources.values())).hexdigest()[:12]}.zip"


class _Pickled:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


class Shipment:
    """Pickles the user's objects so that the executors can load them.

    Code from the user's own modules that the executors cannot import, such as a test file, is sent by value.
    """

    def __init__(self, context: SparkContext) -> None:
        self._context = context
        self._by_value: list[ModuleType] = []
        ship_package(context)

    def check(self, objects: Mapping[str, Any]) -> None:
        """Prove in one job that the executors can load the objects, each under the words that name it in an error."""
        while problem := _probe(self._context, {name: self._checked(name, value) for name, value in objects.items()}):
            self._solve(*problem)

    def wrap(self, value: Any) -> Any:
        """Something that plain pickle, which broadcasts use, turns into ``value`` on the executors."""
        return _Pickled(self.dumps(value))

    def dumps(self, value: Any) -> bytes:
        with _lock:
            added = [
                each for each in self._by_value if each.__name__ not in cloudpickle.list_registry_pickle_by_value()
            ]
            for module in added:
                cloudpickle.register_pickle_by_value(module)
            try:
                return cloudpickle.dumps(value)
            finally:
                for module in added:
                    cloudpickle.unregister_pickle_by_value(module)

    def _checked(self, name: str, value: Any) -> bytes:
        try:
            return self.dumps(value)
        except Exception as error:
            remedy = "Keep locks, files, connections and Spark objects out of it, or create them in its methods."
            if self._by_value:
                remedy += f" Or, as the executors cannot import {self._by_value[-1].__name__!r}, {_HOW_TO_SHIP}"
            raise TypeError(
                f"{name} cannot be pickled, and so cannot go to the executors: {error}. {remedy}"
            ) from error

    def _solve(self, needed_by: str, missing: str | None, cause: str, python: str) -> None:
        module = sys.modules.get(missing or "")
        if needed_by != "sparktrain" and module is not None and module not in self._by_value and _is_users_own(module):
            self._by_value.append(module)
        elif missing is None:
            raise TrainingError(f"{needed_by} cannot be loaded by the executors' Python, {python}: {cause}")
        else:
            raise TrainingError(
                f"{needed_by} needs the module {missing!r}, which the executors' Python, {python}, cannot import. "
                "Install it there, or point PYSPARK_PYTHON to an environment that has it. "
                f"If it is pure Python, {_HOW_TO_SHIP}"
            )


_HOW_TO_SHIP = "ship its .py or .zip file with spark.sparkContext.addPyFile(path) or spark-submit --py-files."


def _is_users_own(module: ModuleType) -> bool:
    """An installed library may hold compiled code or global state, and is never sent by value."""
    file = getattr(module, "__file__", None) or "namespace.py"
    is_installed = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return file.endswith(".py") and not is_installed


def _probe(context: SparkContext, pickles: Mapping[str, bytes]) -> tuple[str, str | None, str, str] | None:
    """What an executor fails to load, the module that it lacks, the error, and its Python."""
    libraries, numpy_version, shared = _LIBRARIES, np.__version__, context.broadcast(pickles)

    def load(partition: Any) -> list[Any]:  # Nested, so that it travels by value and needs none of what it checks.
        import importlib
        import sys

        list(partition)
        name = "sparktrain"
        try:
            for library in (*libraries, "sparktrain.spark.tree"):
                importlib.import_module(library)
            if (theirs := sys.modules["numpy"].__version__).split(".")[0] != numpy_version.split(".")[0]:
                return [
                    (name, None, f"it has NumPy {theirs}, and the driver {numpy_version}. Match them.", sys.executable)
                ]
            for name in shared.value:
                pickle.loads(shared.value[name])
        except Exception as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            return [(name, missing, f"{type(error).__name__}: {error}", sys.executable)]
        return []

    try:
        return next(iter(context.parallelize([], context.defaultParallelism).mapPartitions(load).collect()), None)
    finally:
        shared.destroy()
