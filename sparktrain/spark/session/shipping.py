"""Gets sparktrain and the user's code to the executors, and proves that they can run it before any data is read."""

from __future__ import annotations

import copyreg
import dataclasses
import hashlib
import inspect
import io
import marshal
import pickle
import sys
import sysconfig
import threading
import zipfile
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import resources
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import threadpoolctl
from pyspark import cloudpickle

from sparktrain.errors import TrainingError
from sparktrain.spark.parcels import Pickled
from sparktrain.spark.session import packages
from sparktrain.spark.session.cluster import Cluster, Shared, is_connect
from sparktrain.version import VERSION

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

# Spark 3.5's cloudpickle copies the mark on a dataclass's fields, so one from a notebook would arrive with no fields.
copyreg.pickle(type(dataclasses._FIELD), lambda mark: mark.name)  # type: ignore[attr-defined]

LOWEST_VERSIONS = {"numpy": "1.25", "scipy": "1.11.1", "pyarrow": "17", "pandas": "2.0"}  # As in pyproject.toml.
_TO_ENCRYPT = {"cryptography": "41"}
_Problem = tuple[str, str | None, str, str]  # What fails to load, the module that it lacks, the error, and the Python.
_UNCHECKED_BYTECODE = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # Another Python reads the source.
_MOST_BYTES_IN_A_FUNCTION = 32 * 2**20
_lock = threading.Lock()  # Two fits may share a session, and cloudpickle's list of by-value modules is global.


@cache
def _package() -> tuple[str, bytes]:
    """Return the driver's own sparktrain as a zip file, named by its sources.

    Its bytecode saves each worker compiling it.
    """

    def walk(folder: Traversable, prefix: str) -> Iterator[tuple[str, Traversable]]:
        for entry in folder.iterdir():
            if entry.is_dir():
                yield from walk(entry, f"{prefix}{entry.name}/")
            elif entry.name.endswith(".py"):
                yield prefix + entry.name, entry

    files = dict(walk(resources.files("sparktrain"), "sparktrain/"))
    sources = {member: file.read_bytes() for member, file in sorted(files.items())}
    sources["threadpoolctl.py"] = inspect.getsource(threadpoolctl).encode()  # One file, and rare on clusters.
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for member, text in sources.items():
            archive.writestr(zipfile.ZipInfo(member), text)
            if isinstance(file := files.get(member), Path):
                code = SourceFileLoader(member, str(file)).get_code(member)
                archive.writestr(zipfile.ZipInfo(member + "c"), _UNCHECKED_BYTECODE + marshal.dumps(code))
    return f"sparktrain-{hashlib.sha256(pickle.dumps(sources)).hexdigest()[:12]}.zip", data.getvalue()


class Shipment:
    """Pickles the user's objects so that the executors can load them.

    Code from the user's own modules that the executors cannot import, such as a test file, is sent by value.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_value: list[ModuleType] = []
        self._packages: list[packages.Package] = []
        with _lock:
            cluster.add_package(*_package())

    def check(self, objects: Mapping[str, object], kernels: str = "numpy", model: object = None) -> str | None:
        """Prove in one job that the executors can load the objects, each under the words that name it in an error.

        Unless ``kernels`` are NumPy's, they also get theirs ready, and it gives the reason if one of them cannot.
        Of ``model``, it only proves that its libraries are installed. The executors go on to import those.
        """
        self._checked("The model", model)
        libraries = _libraries_of(model)
        while True:
            pickles = {name: self._checked(name, value) for name, value in objects.items()}
            answers = _probe(self._cluster, pickles, kernels, libraries)
            if not (problems := [answer for answer in answers if isinstance(answer, tuple)]):
                return next((answer for answer in answers if isinstance(answer, str)), None)
            self._solve(*problems[0])

    def wrap(self, value: object) -> Any:
        """Return something that plain pickle, which broadcasts use, turns into ``value`` on the executors."""
        return Pickled(self.dumps(value))

    def for_query(self, value: object) -> Shared[Any]:
        """Share a value with a lazy query's function.

        A large one is broadcast in blocks, and is unpickled once by each process.
        """
        data = self.dumps(value)
        if len(data) > _MOST_BYTES_IN_A_FUNCTION or is_connect(self._cluster.session):
            return self._cluster.share(Pickled(data))  # Spark removes it when the query is collected as garbage.
        return SimpleNamespace(value=Pickled(data))

    def dumps(self, value: object) -> bytes:
        with _lock:
            added = [
                module
                for module in self._by_value
                if module.__name__ not in cloudpickle.list_registry_pickle_by_value()
            ]
            for module in added:
                cloudpickle.register_pickle_by_value(module)
            try:
                return packages.dumps(value, self._packages)
            finally:
                for module in added:
                    cloudpickle.unregister_pickle_by_value(module)

    def _checked(self, name: str, value: object) -> bytes:
        try:
            return self.dumps(value)
        except Exception as error:
            remedy = "Keep locks, files, connections and Spark objects out of it, or create them in its methods."
            if self._by_value:
                remedy += (
                    f" Or, as the executors cannot import {self._by_value[-1].__name__!r}, {self._cluster.how_to_ship}"
                )
            raise TypeError(
                f"{name} cannot be pickled, and so cannot go to the executors: {error}. {remedy}"
            ) from error

    def _solve(self, needed_by: str, missing: str | None, cause: str, python: str) -> None:
        module = sys.modules.get(missing or "")
        if needed_by != "sparktrain" and module is not None and module not in self._by_value and _is_users_own(module):
            self._by_value.append(module)
            with _lock:
                self._packages += filter(None, [packages.ship(self._cluster, module)])
        elif missing is None:
            raise TrainingError(f"{needed_by} cannot be loaded by the executors' Python, {python}: {cause}")
        else:
            raise TrainingError(
                f"{needed_by} needs the module {missing!r}, which the executors' Python, {python}, cannot import. "
                "Install it there, or point PYSPARK_PYTHON to an environment that has it. "
                f"If it is pure Python, {self._cluster.how_to_ship}"
            )


def _is_users_own(module: ModuleType) -> bool:
    """Whether a module is the user's own source. An installed library may hold compiled code or global state."""
    file = getattr(module, "__file__", None) or "namespace.py"
    is_installed = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return file.endswith(".py") and not is_installed


def _libraries_of(value: object) -> list[str]:
    """The installed modules that the value's pickle names."""
    names: dict[str, None] = {}

    class Recorder(cloudpickle.CloudPickler):
        def persistent_id(self, thing: object) -> None:
            if isinstance(thing, ModuleType | type | FunctionType):
                names[thing.__name__ if isinstance(thing, ModuleType) else thing.__module__] = None

    Recorder(io.BytesIO()).dump(value)
    files = {name: getattr(sys.modules.get(name), "__file__", None) or "" for name in names}
    return [name for name, file in files.items() if "-packages" in file and name != "__main__"]


def _probe(
    cluster: Cluster, pickles: Mapping[str, bytes], kernels: str, preloaded: list[str]
) -> list[_Problem | str | None]:
    libraries = LOWEST_VERSIONS | (_TO_ENCRYPT if cluster.encrypts else {})
    version, numpy_version, shared = VERSION, np.__version__, cluster.share(pickles)

    def load() -> _Problem | str | None:  # Nested, so that it travels by value and needs none of what it checks.
        import importlib
        import re
        import sys

        def numbers(version: str) -> list[int]:
            return [int(part) for part in re.findall(r"\d+", version)[:3]]

        name = "sparktrain"
        try:
            for library, lowest in libraries.items():
                if numbers(theirs := importlib.import_module(library).__version__) < numbers(lowest):
                    remedy = f"Install '{library}>={lowest}' there, or point PYSPARK_PYTHON to an environment with it."
                    return name, None, f"it has {library} {theirs}, which is too old. {remedy}", sys.executable
            importlib.import_module("sparktrain.spark.exchange.tree")
            if (theirs := sys.modules["sparktrain"].__version__) != version:
                return name, None, f"it has sparktrain {theirs}, and the driver {version}. Match them.", sys.executable
            importlib.import_module("sparktrain.spark.preloading").finish()
            importlib.import_module("sparktrain.spark.session.packages").unmount_all()
            if (theirs := sys.modules["numpy"].__version__).split(".")[0] != numpy_version.split(".")[0]:
                return name, None, f"it has NumPy {theirs}, and the driver {numpy_version}. Match them.", sys.executable
            for name in shared.value:
                pickle.loads(shared.value[name])
            name = "sparktrain"
            importlib.import_module("sparktrain.spark.latency").shorten()
            compiled = importlib.import_module("sparktrain.kernels.library")
            obstacle = kernels != "numpy" and compiled.obstacle(waits=kernels == "numba")
            if preloaded:
                name = "The model"
                importlib.import_module("sparktrain.spark.tasks").preload(preloaded)
        except Exception as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            return name, missing, f"{type(error).__name__}: {error}", sys.executable
        return f"on an executor, {obstacle}" if obstacle else None

    try:
        return cluster.run_tasks(load, cluster.slots)
    finally:
        shared.destroy()
