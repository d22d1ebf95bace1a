"""This machine's compiled kernels: compiled once, kept in the user's cache folder, and loaded without Numba.

Importing Numba and opening its own cache would cost each Python worker a second, and more memory than a small fit.
"""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import os
import pkgutil
import resource
import subprocess
import sys
import tempfile
import threading
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

from sparktrain.kernels.kernel import calling

MODULES = [f"sparktrain.kernels.{name}" for name in ("encoding", "keys", "layers", "means", "rows", "updates")]
_LEAST_ADDRESS_SPACE = 2 * 2**30  # LLVM maps about 200 MB, which a tighter cap would take from the fit.
_lock = threading.Lock()


def using(is_wanted: bool = True) -> AbstractContextManager[None]:
    """Within it, this thread runs the compiled kernels if they are wanted and this machine has them."""
    return calling(_engine().get_function_address if is_wanted and not obstacle() else None)


def obstacle() -> str | None:
    """Why this process cannot run compiled kernels, if it cannot. The first call on a machine compiles them."""
    if os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        return "NUMBA_DISABLE_JIT is set"
    with _lock:
        return _failure()


@cache
def _failure() -> str | None:
    if 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < _LEAST_ADDRESS_SPACE:
        return "Python's memory is capped below 2 GB"
    try:
        _engine()
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    return None


def target_machine() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target, features = llvm.Target.from_default_triple(), llvm.get_host_cpu_features().flatten()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=3, jit=True)


@cache
def _engine() -> Any:
    if (numba := importlib.util.find_spec("numba")) is None or numba.origin is None:
        raise ImportError("Numba is not installed")
    from llvmlite import binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    sources = [pkgutil.get_data(__name__, f"{name.rpartition('.')[2]}.py") for name in (*MODULES, "kernel", "compiler")]
    cpu = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    key = hashlib.sha256(repr((sources, cpu, numba.origin, llvm.llvm_version_info)).encode()).hexdigest()
    engine.add_object_file(llvm.ObjectFileRef.from_data(_object_file(_folder() / f"kernels-{key[:20]}.o")))
    engine.finalize_object()
    return engine


def _folder() -> Path:
    """What is in it will be run, so it must be this user's alone. On YARN, a container's home cannot be written."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sparktrain")
    for folder in (usual, Path(tempfile.gettempdir(), f"sparktrain-kernels-{os.getuid()}")):
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError:
            continue
        if folder.stat().st_uid == os.getuid() and not folder.stat().st_mode & 0o022 and os.access(folder, os.W_OK):
            return folder
    raise OSError(f"{usual} is not a folder that only this user can write; set XDG_CACHE_HOME")


def _object_file(path: Path) -> bytes:
    with open(path.with_name("lock"), "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # One process compiles, and the machine's others wait for it.
        if not path.exists():
            command = [sys.executable, "-m", "sparktrain.kernels.compiler", str(staged := path.with_suffix(".new"))]
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
            done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"Numba failed with {(done.stderr.strip() or 'no message').splitlines()[-1]}")
            staged.rename(path)
        return path.read_bytes()
