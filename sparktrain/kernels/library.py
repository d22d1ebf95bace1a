"""This machine's compiled kernels: compiled once, kept in the user's cache folder, and loaded without Numba.

Importing Numba would cost each Python worker most of a second and 50 MB. Compiling takes several seconds, in a process
of its own. A kernel declines until that has ended, which changes no result, so a fit need not wait for it.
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
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from sparktrain.kernels.kernel import calling

MODULES = ("embeddings", "encoding", "hashes", "keys", "layers", "means", "members", "rows", "updates")
HAS_NUMBA = "Numba is imported"  # The compiler's first line.
_LEAST_ADDRESS_SPACE = 2 * 2**30  # LLVM maps about 200 MB, which a tighter cap would take from the fit.
_DIGEST_BYTES = 32
_lock = threading.Lock()


def using(is_wanted: bool = True) -> AbstractContextManager[None]:
    """Within it, this thread runs the compiled kernels, if they are wanted and as soon as this machine has them."""
    library = _library() if is_wanted else None
    return calling(library.address if isinstance(library, _Library) else None)


def obstacle(*, waits: bool = False) -> str | None:
    """Why this process cannot run compiled kernels, if it cannot. Unless it ``waits``, they may still be compiling."""
    if isinstance(library := _library(), str):
        return library
    return library.wait() if waits else library.failure


def target_machine() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target, features = llvm.Target.from_default_triple(), llvm.get_host_cpu_features().flatten()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=3, jit=True)


def digest(path: Path, code: bytes) -> bytes:
    """What the cached file starts with. LLVM checks nothing, and ends the process on code that is damaged."""
    return hashlib.sha256(path.name.encode() + code).digest()


class _Library:
    def __init__(self) -> None:
        if importlib.util.find_spec("numba") is None:
            raise ImportError("Numba is not installed")
        import llvmlite
        from llvmlite import binding as llvm

        sources = [pkgutil.get_data(__name__, f"{name}.py") for name in (*MODULES, "kernel", "compiler")]
        cpu = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        # Each Numba has an llvmlite of its own. No path plays a part, as each container has another.
        key = hashlib.sha256(repr((sources, cpu, llvmlite.__version__, llvm.llvm_version_info)).encode()).hexdigest()
        self._path, self._engine = _folder() / f"kernels-{key[:20]}.o", None
        self._compiler: subprocess.Popen[str] | None = None
        self._refusal: str | None = None
        with suppress(BlockingIOError):  # Another process is compiling.
            self._compile(fcntl.LOCK_EX | fcntl.LOCK_NB)

    @property
    def failure(self) -> str | None:
        failed = self._path.with_suffix(".failed")
        if not failed.is_file():
            return self._refusal
        return f"Numba failed with {failed.read_text(errors='replace')} (delete {failed} to retry)"

    def _code(self) -> bytes | None:
        """``None`` if the file is absent or damaged. The compiler then replaces it."""
        try:
            data = self._path.read_bytes()
        except OSError:
            return None
        code = data[_DIGEST_BYTES:]
        return code if data[:_DIGEST_BYTES] == digest(self._path, code) else None

    def wait(self) -> str | None:
        self._compile(fcntl.LOCK_EX)
        if self._compiler:
            self._compiler.wait()
        return None if self._code() else self.failure or "the process that compiled them was killed"

    def address(self, name: str) -> int:
        """0 while they are being compiled."""
        with _lock:
            if self._engine is None and (code := self._code()):
                from llvmlite import binding as llvm

                engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                engine.finalize_object()
                self._engine = engine
            return 0 if self._engine is None else self._engine.get_function_address(name)

    def _compile(self, locking: int) -> None:
        """The compiler inherits the lock, and finishes even if this process ends."""
        if self._code():
            return
        with open(self._path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, locking)
            if self._code():
                return
            self._path.unlink(missing_ok=True)  # So that no kernel's call reads a damaged file again.
            if self.failure:
                return
            self._compiler = subprocess.Popen(
                [sys.executable, "-m", "sparktrain.kernels.compiler", str(self._path)],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        assert self._compiler.stdout
        with self._compiler.stdout as lines:
            last = "no message"
            for last in map(str.strip, lines):
                if last == HAS_NUMBA:
                    return
        self._refusal = f"importing Numba failed with {last}"


def _library() -> _Library | str:
    if os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        return "NUMBA_DISABLE_JIT is set"
    if 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < _LEAST_ADDRESS_SPACE:
        return "Python's memory is capped below 2 GB"
    with _lock:
        return _opened()


@cache
def _opened() -> _Library | str:
    try:
        return _Library()
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)


def _folder() -> Path:
    """What is in it will be run, so it must be this user's alone. On YARN, a container's home cannot be written."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sparktrain")
    for folder in (usual, Path(tempfile.gettempdir(), f"sparktrain-kernels-{os.getuid()}")):
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            found = folder.lstat()
            if found.st_uid == os.getuid() and not found.st_mode & 0o022 and os.access(folder, os.W_OK):
                folder.chmod(0o700)
                return folder
    raise OSError(f"{usual} is not a folder that only this user can write (set XDG_CACHE_HOME)")
