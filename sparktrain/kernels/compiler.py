"""Compiles every kernel for this CPU into one object file. It is run as a program, so that no worker imports Numba."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

from sparktrain.kernels.kernel import INLINED, Kernel, add_row, prefetch
from sparktrain.kernels.library import HAS_NUMBA, MODULES, digest, target_machine

_OPTIONS = {"error_model": "numpy"}  # A division by zero raises nothing, so the code needs no Python when it runs.


def object_file() -> bytes:
    machine, whole, kernels = target_machine(), llvm.parse_assembly(""), list(_kernels())
    for helper in INLINED:
        register_jitable(forceinline=True, **_OPTIONS)(helper)
    for each in kernels:
        function = _for_c(each)
        module = llvm.parse_assembly(function.inspect_llvm())
        for defined in module.functions:
            if defined.name == function.native_name:
                defined.name = each.name
            elif not defined.is_declaration:
                defined.linkage = "internal"
        whole.link_in(module)
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()  # It proves that no loop raises, which leaves Numba's handling of exceptions unused.
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(whole, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    needed = {each.name for each in whole.functions if each.is_declaration and not each.name.startswith("llvm.")}
    if needed := needed - {"sqrt", "sqrtf"}:  # Loading such a file would end the process.
        raise RuntimeError(f"the kernels call {sorted(needed)}, which only Numba can supply")
    return machine.emit_object(whole)


def _kernels() -> Iterator[Kernel]:
    for name in MODULES:
        module = importlib.import_module(f"sparktrain.kernels.{name}")
        yield from (each for each in vars(module).values() if isinstance(each, Kernel))


def _for_c(kernel: Kernel) -> Any:
    """A C function that makes arrays of addresses and shapes, and runs the loop on them."""
    names, types, arguments = [], [], []
    for number, (dtype, axes, _) in enumerate(kernel.parameters):
        name, shape = f"a{number}", [f"a{number}_{axis}" for axis in range(axes)]
        names += [name, *shape]
        types += [numba.types.CPointer(numba.from_dtype(dtype)) if axes else numba.from_dtype(dtype)]
        types += [numba.int64] * axes
        arguments.append(f"carray({name}, ({', '.join(shape)},))" if axes else name)
    scope = {"carray": numba.carray, "loop": numba.njit(inline="always", **_OPTIONS)(kernel.loop)}
    function = eval(f"lambda {', '.join(names)}: loop({', '.join(arguments)})", scope)
    return numba.cfunc(numba.int64(*types), **_OPTIONS)(function)


@intrinsic
def _prefetch_at(typing: object, address: object) -> tuple[object, object]:
    def generate(context: object, builder: Any, signature: object, arguments: list[object]) -> None:
        pointer, whole = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, whole, whole, whole])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), whole(0), whole(3), whole(1)])  # Data to read.

    return numba.void(numba.int64), generate


@overload(prefetch, inline="always")
def _prefetch(array, index):  # type: ignore[no-untyped-def]  # Numba wants the lambda's very signature.
    return lambda array, index: _prefetch_at(numba.int64(array.ctypes.data) + index * array.strides[0])


@intrinsic(prefer_literal=True)
def _add_lanes(typing: object, target: object, source: object, weight: object, lanes: Any) -> tuple[object, object]:
    def generate(context: object, builder: Any, signature: object, arguments: list[object]) -> None:
        vector, places = (ir.VectorType(kind, lanes.literal_value) for kind in (ir.FloatType(), ir.IntType(32)))
        into, given = (builder.inttoptr(address, vector.as_pointer()) for address in arguments[:2])
        first = builder.insert_element(vector(None), arguments[2], ir.IntType(32)(0))
        scaled = builder.fmul(builder.load(given, align=4), builder.shuffle_vector(first, first, places(None)))
        builder.store(builder.fadd(builder.load(into, align=4), scaled), into, align=4)

    return numba.void(numba.int64, numba.int64, numba.float32, lanes), generate


@overload(add_row, jit_options={"forceinline": True})
def _add_row(sums, target, table, source, weight):  # type: ignore[no-untyped-def]
    def add(sums, target, table, source, weight):  # type: ignore[no-untyped-def]
        left = sums.shape[1]
        into = numba.int64(sums.ctypes.data) + 4 * left * target
        given = numba.int64(table.ctypes.data) + 4 * left * source
        if left == 8:  # The usual sizes of an embedding get loops of their own.
            return _add_lanes(into, given, weight, 8)
        if left == 4:
            return _add_lanes(into, given, weight, 4)
        while left >= 8:
            _add_lanes(into, given, weight, 8)
            into, given, left = into + 32, given + 32, left - 8
        if left >= 4:
            _add_lanes(into, given, weight, 4)
            into, given, left = into + 16, given + 16, left - 4
        while left:
            _add_lanes(into, given, weight, 1)
            into, given, left = into + 4, given + 4, left - 1

    return add


def main(path: Path) -> None:
    print(HAS_NUMBA, flush=True)
    try:
        code = object_file()
    except Exception as error:
        path.with_suffix(".failed").write_text(f"{type(error).__name__}: {str(error).partition(os.linesep)[0]}")
        return
    path.with_suffix(".new").write_bytes(digest(path, code) + code)
    path.with_suffix(".new").rename(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
