"""What a kernel is, and how it is called.

A kernel is a loop over arrays that the caller has allocated. It says whether it did the work, and so is used as
``if not kernel(...):`` around the NumPy form. It declines while kernels are off, and when an array has another type or
layout than its annotation names. Nothing checks a compiled index, so a loop first checks whatever a user could have
shaped, and returns ``False`` to leave the error to NumPy.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, cast, get_args, get_type_hints

import numpy as np

T = TypeVar("T")
Loop = TypeVar("Loop", bound=Callable[..., bool])
Function = TypeVar("Function", bound=Callable[..., Any])
Addresses = Callable[[str], int]  # Where the machine code of the kernel with that name starts, or 0.

Float: TypeAlias = Annotated[float, np.float32, 0]
Floats: TypeAlias = Annotated[np.ndarray, np.float32, 1]
FloatRows: TypeAlias = Annotated[np.ndarray, np.float32, 2]
FloatCube: TypeAlias = Annotated[np.ndarray, np.float32, 3]
Doubles: TypeAlias = Annotated[np.ndarray, np.float64, 1]
DoubleRows: TypeAlias = Annotated[np.ndarray, np.float64, 2]
DoubleCube: TypeAlias = Annotated[np.ndarray, np.float64, 3]
Ints: TypeAlias = Annotated[np.ndarray, np.int32, 1]
Longs: TypeAlias = Annotated[np.ndarray, np.int64, 1]
LongRows: TypeAlias = Annotated[np.ndarray, np.int64, 2]
Hashes: TypeAlias = Annotated[np.ndarray, np.uint64, 1]
HashRows: TypeAlias = Annotated[np.ndarray, np.uint64, 2]
Bytes: TypeAlias = Annotated[np.ndarray, np.uint8, 1]
Words: TypeAlias = Annotated[np.ndarray, np.uint32, 1]
WordRows: TypeAlias = Annotated[np.ndarray, np.uint32, 2]
Codes: TypeAlias = Annotated[np.ndarray, np.uint16, 1]
Index: TypeAlias = int | np.integer
Out: TypeAlias = Annotated[T, "written"]

AHEAD = 24  # How many turns of a tight loop a fetch from memory takes.
INLINED: list[Callable[..., Any]] = []
_addresses: ContextVar[Addresses | None] = ContextVar("kernels", default=None)


class Parameter(NamedTuple):
    dtype: np.dtype[Any]
    axes: int = 0
    is_written: bool = False


class Kernel:
    """In C, an array is its address followed by its shape. ctypes releases the GIL for the call."""

    def __init__(self, loop: Callable[..., bool]) -> None:
        self.loop, self.name = loop, loop.__name__
        hints = [hint for name, hint in get_type_hints(loop, include_extras=True).items() if name != "return"]
        described = (get_args(hint)[1:] or (np.float64 if hint is float else np.int64, 0) for hint in hints)
        self.parameters = [Parameter(np.dtype(dtype), axes, bool(marks)) for dtype, axes, *marks in described]
        self._function: Callable[..., int] | None = None

    def __call__(self, *arguments: Any) -> bool:
        if (addresses := _addresses.get()) is None:
            return False
        if self._function is None:
            if not (address := addresses(self.name)):
                return False
            self._function = ctypes.CFUNCTYPE(ctypes.c_int64, *self._c_types())(address)
            self._owner = addresses  # The machine code is freed with it.
        flat: list[Any] = []
        for argument, (dtype, axes, is_written) in zip(arguments, self.parameters, strict=True):
            if not axes:
                flat.append(float(argument) if dtype.kind == "f" else int(argument))
                continue
            if type(argument) is not np.ndarray or argument.dtype != dtype or argument.ndim != axes:
                return False
            flags = argument.flags
            if not (flags.carray if is_written else flags.c_contiguous and flags.aligned):
                return False
            flat += argument.ctypes.data, *argument.shape
        return bool(self._function(*flat))

    def _c_types(self) -> Iterator[Any]:
        for dtype, axes, _ in self.parameters:
            yield ctypes.c_void_p if axes else np.ctypeslib.as_ctypes_type(dtype)
            yield from [ctypes.c_int64] * axes


def kernel(loop: Loop) -> Loop:
    return cast(Loop, Kernel(loop))


def inlined(function: Function) -> Function:
    """Mark a function that kernels call."""
    INLINED.append(function)
    return function


def prefetch(array: np.ndarray, index: Index) -> None:
    """In a kernel, it has the CPU start to fetch that row from memory. Any index is safe."""


def add_row(sums: np.ndarray, target: Index, table: np.ndarray, source: Index, weight: np.float32) -> None:
    """In a kernel, it adds a multiple of a row with vector instructions, which LLVM would keep for far longer rows."""
    sums[target] += table[source] * weight


def are_on() -> bool:
    return _addresses.get() is not None


@contextmanager
def calling(addresses: Addresses | None) -> Iterator[None]:
    """Within it, this thread's kernels run that machine code or, given ``None``, decline."""
    token = _addresses.set(addresses)
    try:
        yield
    finally:
        _addresses.reset(token)
