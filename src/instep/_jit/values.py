"""The values of a kernel. An operation on them computes nothing: it writes the LLVM instruction that will."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from llvmlite import ir

from instep._jit.target import CACHE_LINE, Target

WORD = ir.IntType(64)
LANE = ir.IntType(32)
BYTE = ir.IntType(8)
SINGLE, DOUBLE = ir.FloatType(), ir.DoubleType()


@dataclass
class Program:
    """The LLVM module being written, and the place in it where the next instruction goes."""

    target: Target
    module: ir.Module
    builder: Any = None
    functions: dict[Any, ir.Function] = field(default_factory=dict)


PROGRAM: ContextVar[Program] = ContextVar("program")


def target() -> Target:
    return PROGRAM.get().target


def emit() -> Any:
    return PROGRAM.get().builder


def real_type(width: int = 1, kind: ir.Type | None = None) -> ir.Type:
    """Of SINGLE or DOUBLE numbers; by default, of the target's."""
    kind = kind or (DOUBLE if target().real_bytes == 8 else SINGLE)
    return kind if width == 1 else ir.VectorType(kind, width)


def intrinsic(name: str, returns: ir.Type, *arguments: Any) -> Any:
    module = PROGRAM.get().module
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return emit().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


class Value:
    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known until it runs: use when() or choose().")

    @classmethod
    def from_word(cls, word: Any) -> Self:
        """Every argument and record field travels as 64 bits."""
        return cls(word)

    def to_word(self) -> Any:
        return self.llvm


def _integer(instruction: str, *options: str) -> Any:
    return lambda a, b: Int(getattr(emit(), instruction)(*options, a.llvm, Int.of(b).llvm))


class Int(Value):
    """A 64-bit integer, or the one bit that a comparison gives."""

    @staticmethod
    def of(value: "Int | int") -> "Int":
        return value if isinstance(value, Int) else Int(WORD(int(value)))

    __add__ = __radd__ = _integer("add")
    __mul__ = __rmul__ = _integer("mul")
    __sub__ = _integer("sub")
    __floordiv__ = _integer("sdiv")  # operands are never negative, so this is Python's rounding too
    __mod__ = _integer("srem")
    __rshift__ = _integer("ashr")
    __and__ = _integer("and_")
    __or__ = _integer("or_")
    __lt__ = _integer("icmp_signed", "<")
    __le__ = _integer("icmp_signed", "<=")
    __gt__ = _integer("icmp_signed", ">")
    __ge__ = _integer("icmp_signed", ">=")
    equals = _integer("icmp_signed", "==")

    def to_real(self, kind: ir.Type) -> "Real":
        return Real(emit().sitofp(self.llvm, kind))


def _arithmetic(instruction: str) -> Any:
    return lambda a, b: Real(getattr(emit(), instruction)(a.llvm, a.like(b).llvm))


class Real(Value):
    """A floating-point number, or a vector of them. A vector may be several registers wide."""

    @staticmethod
    def of(number: float, width: int = 1, kind: ir.Type | None = None) -> "Real":
        return Real(ir.Constant(real_type(width, kind), number if width == 1 else [number] * width))

    @staticmethod
    def joined(numbers: "list[Real]") -> "Real":
        vector = ir.Constant(real_type(len(numbers), numbers[0].kind), ir.Undefined)
        for lane, number in enumerate(numbers):
            vector = emit().insert_element(vector, number.llvm, LANE(lane))
        return Real(vector)

    @classmethod
    def from_word(cls, word: Any) -> Self:
        return cls(emit().fptrunc(emit().bitcast(word, DOUBLE), real_type()))

    def to_word(self) -> Any:
        return emit().bitcast(emit().fpext(self.llvm, DOUBLE), WORD)

    __add__ = _arithmetic("fadd")
    __sub__ = _arithmetic("fsub")
    __mul__ = _arithmetic("fmul")
    __truediv__ = _arithmetic("fdiv")

    def __neg__(self) -> "Real":
        return Real(emit().fneg(self.llvm))

    def __abs__(self) -> "Real":
        return Real(intrinsic(f"llvm.fabs.{self._suffix}", self.llvm.type, self.llvm))

    @property
    def _suffix(self) -> str:
        return f"{f'v{self.width}' if self.width > 1 else ''}{self.kind.intrinsic_name}"

    @property
    def width(self) -> int:
        return getattr(self.llvm.type, "count", 1)

    @property
    def kind(self) -> ir.Type:
        return getattr(self.llvm.type, "element", self.llvm.type)

    def to(self, kind: ir.Type) -> "Real":
        convert = emit().fpext if kind == DOUBLE else emit().fptrunc
        return Real(convert(self.llvm, real_type(self.width, kind)))

    def truncated(self) -> Int:
        return Int(emit().fptosi(self.llvm, WORD))

    def __lt__(self, other: "Real | float") -> Int:
        """A bit for each number. It is false for NaN."""
        return Int(emit().fcmp_ordered("<", self.llvm, self.like(other).llvm))

    def not_above(self, other: "Real") -> Int:
        """True for NaN."""
        return Int(emit().fcmp_unordered("<=", self.llvm, other.llvm))

    def where(self, test: Int, otherwise: "Real") -> "Real":
        return Real(emit().select(test.llvm, self.llvm, otherwise.llvm))

    def like(self, other: "Real | float") -> "Real":
        """`other`, repeated to this width."""
        if not isinstance(other, Real):
            return Real.of(other, self.width, self.kind)
        if other.width == self.width:
            return other
        first = Real(emit().insert_element(ir.Constant(self.llvm.type, ir.Undefined), other.llvm, LANE(0)))
        return first.shuffled(first, [0] * self.width)

    def times_plus(self, factor: "Real | float", addend: "Real | float") -> "Real":
        """self * factor + addend, in one instruction where the CPU has it."""
        name = f"llvm.fmuladd.{self._suffix}"
        return Real(
            intrinsic(name, self.llvm.type, self.llvm, self.like(factor).llvm, self.like(addend).llvm)
        )

    def clamped(self, low: "Real | float", high: "Real | float") -> "Real":
        """NaN stays NaN."""
        value = self.llvm
        for beyond, bound in ("<", self.like(low).llvm), (">", self.like(high).llvm):
            value = emit().select(emit().fcmp_ordered(beyond, value, bound), bound, value)
        return Real(value)

    def with_bits(self, instruction: str, operand: int) -> "Real":
        """Apply an integer instruction, such as `shl`, to each number's bits."""
        kind = ir.IntType(8 * target().real_bytes)
        constant = (
            kind(operand) if self.width == 1 else ir.VectorType(kind, self.width)([operand] * self.width)
        )
        bits = getattr(emit(), instruction)(emit().bitcast(self.llvm, constant.type), constant)
        return Real(emit().bitcast(bits, self.llvm.type))

    def shuffled(self, other: "Real", lanes: list[int]) -> "Real":
        """These lanes of the two vectors laid end to end."""
        return Real(emit().shuffle_vector(self.llvm, other.llvm, ir.VectorType(LANE, len(lanes))(lanes)))

    def folded(self, width: int = 1) -> "Real":
        """Its halves added, until `width` numbers are left. Quicker than `total`, which adds in order."""
        if self.width <= max(width, 2):
            return self.total() if width == 1 else self
        half = self.width // 2
        lower, upper = (self.shuffled(self, list(range(at, at + half))) for at in (0, half))
        return (lower + upper).folded(width)

    def total(self) -> "Real":
        if self.width == 1:
            return self
        first, *rest = (Real(emit().extract_element(self.llvm, LANE(lane))) for lane in range(self.width))
        return sum(rest, first)


class Address(Value):
    def __add__(self, offset: Int | int) -> Self:
        return type(self)(emit().gep(self.llvm, [Int.of(offset).llvm]))

    def to_word(self) -> Any:
        return emit().ptrtoint(self.llvm, WORD)

    def given(self) -> Int:
        """False where Python passed None."""
        return Int(emit().icmp_unsigned("!=", self.to_word(), WORD(0)))


class Ints(Address):
    @classmethod
    def from_word(cls, word: Any) -> Self:
        return cls(emit().inttoptr(word, WORD.as_pointer()))

    def __getitem__(self, at: Int | int) -> Int:
        return Int(emit().load((self + at).llvm))

    def __setitem__(self, at: Int | int, value: Int) -> None:
        emit().store(value.llvm, (self + at).llvm)


class Reals(Address):
    """`reals[at, width]` reads `width` numbers from `at`. `reals[at] = vector` writes as many as it holds."""

    kind: ir.Type | None = None

    @classmethod
    def from_word(cls, word: Any) -> Self:
        return cls(emit().inttoptr(word, real_type(1, cls.kind).as_pointer()))

    @classmethod
    def on_the_stack(cls, count: int) -> Self:
        """Room that lasts as long as the routine."""
        with emit().goto_entry_block():
            room = emit().alloca(real_type(1, cls.kind), count)
        room.align = CACHE_LINE
        return cls(room)

    def __getitem__(self, span: tuple[Int | int, int]) -> Real:
        return Real(emit().load(self._vector(*span), align=4))

    def at_most(self, count: Int, width: int) -> Real:
        """A vector of the first `count` numbers and then zeros. What lies beyond them is not touched."""
        zeros, lanes = Real.of(0.0, width), Real(real_type(width)([float(lane) for lane in range(width)]))
        present = lanes < count.to_real(zeros.kind)
        name = f"llvm.masked.load.{zeros._suffix}.p0"
        return Real(
            intrinsic(name, zeros.llvm.type, self._vector(0, width), LANE(4), present.llvm, zeros.llvm)
        )

    def __setitem__(self, at: Int | int, value: Real) -> None:
        emit().store(value.llvm, self._vector(at, value.width), align=4)

    def add(self, at: Int | int, value: Real) -> None:
        self[at] = self[at, value.width] + value

    def prefetch(self, at: Int | int, level: int = 1) -> None:
        """Start to bring a line into this level of the cache. Any address will do: this cannot fault."""
        byte = emit().bitcast((self + at).llvm, BYTE.as_pointer())
        intrinsic("llvm.prefetch.p0", ir.VoidType(), byte, LANE(0), LANE(4 - level), LANE(1))

    def _vector(self, at: Int | int, width: int) -> Any:
        return emit().bitcast((self + at).llvm, real_type(width, self.kind).as_pointer())


class Singles(Reals):
    """float32, whatever the target's precision."""

    kind = SINGLE


class Doubles(Reals):
    kind = DOUBLE


class Flags(Address):
    """Booleans, a byte each, read as the numbers 0 and 1."""

    @classmethod
    def from_word(cls, word: Any) -> Self:
        return cls(emit().inttoptr(word, BYTE.as_pointer()))

    def __getitem__(self, span: tuple[Int | int, int]) -> Real:
        at, width = span
        kind = BYTE if width == 1 else ir.VectorType(BYTE, width)
        flags = emit().load(emit().bitcast((self + at).llvm, kind.as_pointer()), align=1)
        return Real(emit().uitofp(flags, real_type(width)))


Held = TypeVar("Held", bound=Value)


class Variable(Generic[Held]):
    """A value that changes from one turn of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, initial: Held) -> None:
        self._kind = type(initial)
        with emit().goto_entry_block():
            self._slot = emit().alloca(initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> Held:
        return self._kind(emit().load(self._slot))

    @value.setter
    def value(self, new: Held) -> None:
        emit().store(new.llvm, self._slot)
