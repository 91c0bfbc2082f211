"""Turns a Python function that writes IR into machine code for this processor, with llvmlite."""

import ctypes
import functools
import inspect
import itertools
import platform
import sys
from collections.abc import Callable
from typing import Any

CompiledFunction = Callable[..., int]

# CPU time to import llvmlite 0.50 and start LLVM, on a 2-core EPYC virtual machine.
_START_SECONDS = 0.04
_DTYPES = {"Int": "i64", "Float": "f32", "Double": "f64"}
_C_TYPES: dict[str, Any] = {"i64": ctypes.c_int64, "f32": ctypes.c_float, "f64": ctypes.c_double}
_function_numbers = itertools.count()


def start_seconds() -> float:
    """Estimates the time to start LLVM, which only the first compilation pays."""
    return 0.0 if "llvmlite.binding" in sys.modules else _START_SECONDS


def compile_function(write: Callable[..., Any], **constants: object) -> CompiledFunction:
    """Calls `write(code, *arguments, **constants)`, and compiles the IR that it adds to `code`.

    `write` annotates each of its `arguments` as `Int`, `Float` or `Double`. A call of the result
    releases the GIL. Only one thread may compile at a time.
    """
    llvm, engine = _start_llvm()
    from loadtune.kernels.code import Code

    _, *parameters = inspect.signature(write).parameters.values()
    dtypes = [_DTYPES[each.annotation] for each in parameters if each.name not in constants]
    name = f"loadtune_kernel_{next(_function_numbers)}"
    code = Code(name, dtypes)
    result = write(code, *code.arguments, **constants)
    module = llvm.parse_assembly(code.finish(result))
    # LLVM ends the process on IR that is not valid, where this raises.
    module.verify()
    engine.add_module(module)
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *(_C_TYPES[dtype] for dtype in dtypes))
    return prototype(engine.get_function_address(name))


def address_of(name: str) -> int:
    """Finds a function of the C library, for compiled code to call."""
    c_library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    return ctypes.cast(c_library[name], ctypes.c_void_p).value or 0


@functools.cache
def _start_llvm() -> tuple[Any, Any]:
    """Starts LLVM. Returns llvmlite's binding, and the engine that owns all compiled code."""
    # On ARM, C compilers fuse multiplications with additions. That changes a library's pixels so
    # seldom that no check would be sure to find it.
    if platform.machine().lower() not in ("x86_64", "amd64") or sys.maxsize < 2**32:
        raise RuntimeError("The kernels need an x86-64 processor.")
    import llvmlite.binding as llvm  # type: ignore[import-untyped]

    # With LLVM 20, llvmlite began to do this itself, and to refuse the call.
    if llvm.llvm_version_info < (20,):
        llvm.initialize()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Raises where the system forbids code that is made at run time, as SELinux can.
    llvm.check_jit_execution()
    features = llvm.get_host_cpu_features()
    if not (features.get("avx2") and features.get("fma")):
        raise RuntimeError("The kernels need AVX2 and FMA.")
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten(), jit=True
    )
    return llvm, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
