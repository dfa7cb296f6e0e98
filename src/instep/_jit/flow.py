"""Loops, branches, routines and records for kernels.

A kernel's Python runs once, at compile time. `for i in loop(n)` and `with when(test)` write a loop and a
branch; a plain `for` or `if` unrolls or specialises the code.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any, Self

from llvmlite import ir

from instep._jit.values import PROGRAM, WORD, Int, Ints, Value, Variable, emit, target


def repeat(test: Callable[[], Int]) -> Iterator[None]:
    """`for _ in repeat(test)` is a while loop."""
    check, body, after = (emit().append_basic_block() for _ in range(3))
    emit().branch(check)
    emit().position_at_end(check)
    emit().cbranch(test().llvm, body, after)
    emit().position_at_end(body)
    yield
    emit().branch(check)
    emit().position_at_end(after)


def loop(stop: Int | int, *, start: Int | int = 0, step: Int | int = 1) -> Iterator[Int]:
    counter = Variable(Int.of(start))
    for _ in repeat(lambda: counter.value < stop):
        now = counter.value
        yield now
        counter.value = now + step


def blocks(stop: Int, size: Int | int, *, start: Int | int = 0) -> Iterator[tuple[Int, Int]]:
    """Each block's beginning and size. The last may be short."""
    for begin in loop(stop, start=start, step=size):
        yield begin, least(stop - begin, size)


def spans(count: Int, width: int | None = None) -> Iterator[tuple[Int, int]]:
    """Places and widths that cover `count` numbers: whole vectors, then the rest one by one."""
    width = width or target().lanes
    whole = count // width * width
    for at in loop(whole, step=width):
        yield at, width
    for at in loop(count, start=whole):
        yield at, 1


@contextmanager
def when(test: Int) -> Iterator[None]:
    with emit().if_then(_bit(test)):
        yield


def either(test: Int) -> Iterator[bool]:
    """`for flag in either(test)` writes its body twice, with a Python bool, and runs the one that applies."""
    with emit().if_else(_bit(test)) as branches:
        for flag, branch in zip((True, False), branches, strict=True):
            with branch:
                yield flag


def choose(test: Int, yes: Int | int, no: Int | int) -> Int:
    return Int(emit().select(_bit(test), Int.of(yes).llvm, Int.of(no).llvm))


def least(a: Int, b: Int | int) -> Int:
    return choose(a < b, a, b)


def _bit(test: Int) -> Any:
    return test.llvm if test.llvm.type.width == 1 else emit().icmp_signed("!=", test.llvm, WORD(0))


@cache
def source_digest(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.glob("*.py"))))).digest()


class Record(Value):
    """Named 64-bit fields, declared by annotation. Python fills them in through `calls.Filled`."""

    def __init_subclass__(cls) -> None:
        # Read on import: after an upgrade, a job that is still running must not store old code as the new.
        for file in (__file__, inspect.getfile(cls)):
            source_digest(Path(file).parent)

    def __init__(self, llvm: Any) -> None:
        super().__init__(llvm)
        words = Ints.from_word(llvm)
        for place, (name, kind) in enumerate(inspect.get_annotations(type(self)).items()):
            setattr(self, name, kind.from_word(words[place].llvm))  # LLVM drops the loads that go unused

    @classmethod
    def at(cls, addresses: Ints, index: Int | int) -> Self:
        return cls(addresses[index].llvm)


def routine(body: Callable[..., None]) -> Callable[..., None]:
    """Compile `body` once, as a function for other kernels. Its annotations give the arguments' kinds."""
    kinds = [parameter.annotation for parameter in inspect.signature(body).parameters.values()]

    @wraps(body)
    def call(*arguments: Value | int) -> None:
        program = PROGRAM.get()
        if body not in program.functions:
            with function(body.__name__, len(kinds)) as defined:
                defined.linkage = "internal"
                defined.attributes.add("noinline")
                body(*(kind.from_word(word) for kind, word in zip(kinds, defined.args, strict=True)))
            program.functions[body] = defined
        words = [(Int.of(given) if isinstance(given, int) else given).to_word() for given in arguments]
        emit().call(program.functions[body], [emit().zext(word, WORD) for word in words])

    return call


@contextmanager
def function(name: str, arguments: int) -> Iterator[ir.Function]:
    """Inside, instructions go to a new function of that many words."""
    program = PROGRAM.get()
    caller = program.builder
    defined = ir.Function(program.module, ir.FunctionType(ir.VoidType(), [WORD] * arguments), name)
    defined.attributes.add("nounwind")
    program.builder = ir.IRBuilder(defined.append_basic_block())
    first = defined.append_basic_block()
    emit().branch(first)  # the entry block holds the variables alone
    emit().position_at_end(first)
    yield defined
    emit().ret_void()
    program.builder = caller
