"""From kernels to machine code, through a cache on disk."""

import hashlib
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding, ir

from instep._base.errors import InputError
from instep._base.files import replacing
from instep._base.host.machine import cache_root
from instep._jit.flow import function, repeat, source_digest
from instep._jit.target import Target
from instep._jit.values import (
    BYTE,
    LANE,
    PROGRAM,
    WORD,
    Int,
    Ints,
    Program,
    Variable,
    emit,
    intrinsic,
)

log = logging.getLogger(__name__)

Kernel = Callable[[Any], None]  # takes one Record
FLUSH_SUBNORMALS = 0x8040  # x86's FTZ and DAZ bits
DIGEST_BYTES = 32


@cache
def load(kernel: Kernel, target: Target) -> Any:
    """An LLVM engine that holds the kernel as the function `run`, which `calls.Entry` calls."""
    try:
        binding.check_jit_execution()
    except OSError as error:
        raise InputError(
            f"This system forbids compiled kernels ({error}). Allow executable memory, or train a "
            "forecaster with the engine 'reference'."
        ) from error
    code = _cached_code(kernel, target)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine(target))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def machine(target: Target) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


def optimized(kernel: Kernel, target: Target) -> Any:
    """The kernel as an LLVM module. Its vectors and unrolling are explicit, so LLVM adds none."""
    program = Program(target, ir.Module())
    program.module.triple = target.triple
    program.module.data_layout = str(machine(target).target_data)
    token = PROGRAM.set(program)
    try:
        _write_entry(kernel, target)
    finally:
        PROGRAM.reset(token)
    module = binding.parse_assembly(str(program.module))
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine(target), tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _write_entry(kernel: Kernel, target: Target) -> None:
    """run(queue): take jobs from [taken, count, address, address, ...] until none is left.

    Gradients that fade through time become subnormal, which many x86 cores compute 100 times slower.
    They are flushed to zero while the kernel runs.
    """
    (record,) = (parameter.annotation for parameter in inspect.signature(kernel).parameters.values())
    with function("run", 1) as entry:
        queue = Ints.from_word(entry.args[0])
        flushes = target.flushes_subnormals and target.triple.startswith("x86_64")
        if flushes:
            mode = emit().alloca(LANE)
            intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), emit().bitcast(mode, BYTE.as_pointer()))
            callers_mode = emit().load(mode)
            _set_x86_mode(mode, emit().or_(callers_mode, LANE(FLUSH_SUBNORMALS)))
        job = Variable(Int.of(0))

        def take() -> Int:
            job.value = Int(emit().atomic_rmw("add", queue.llvm, WORD(1), "monotonic"))
            return job.value < queue[1]

        for _ in repeat(take):
            kernel(record.at(queue + 2, job.value))
        if flushes:
            _set_x86_mode(mode, callers_mode)


def _set_x86_mode(slot: Any, mode: Any) -> None:
    emit().store(mode, slot)
    intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), emit().bitcast(slot, BYTE.as_pointer()))


def _cached_code(kernel: Kernel, target: Target) -> bytes:
    """A cache file is the code's SHA-256 and then the code. A damaged one is compiled again.

    Ranks that start at once each compile and each replace the file whole, so none waits on a lock.
    """
    name = f"{kernel.__name__}-{target.precision}-{_fingerprint(kernel, target)}.bin"
    with suppress(OSError, RuntimeError):
        stored = (cache_root() / "kernels" / name).read_bytes()
        if hashlib.sha256(stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
            return stored[DIGEST_BYTES:]
    code = machine(target).emit_object(optimized(kernel, target))
    try:
        (folder := cache_root() / "kernels").mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(folder / name, durable=False) as scratch:
            scratch.write_bytes(hashlib.sha256(code).digest() + code)
    except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home folder
        log.info("Kernels will be compiled at each start (%s). Set INSTEP_CACHE to a writable folder.", error)
    return code


def _fingerprint(kernel: Kernel, target: Target) -> str:
    """Of all that decides the code, so that unlike hosts and releases can share one home folder."""
    digest = hashlib.sha256(repr((llvmlite.__version__, target)).encode())
    for folder in (Path(__file__).parent, Path(inspect.getfile(kernel)).parent):
        digest.update(source_digest(folder))
    return digest.hexdigest()[:24]
