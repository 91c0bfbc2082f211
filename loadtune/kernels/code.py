"""Writes LLVM's IR through Python's operators, on numbers and vectors.

Nothing is computed here: `a + b` on two `Value`s adds an instruction to the function that their
`Code` is writing. This imports llvmlite, so kernels import it only for their annotations.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import ir  # type: ignore[import-untyped]

# Bytes are unsigned, and the wider integers signed. An address is an i64.
_TYPES = {
    "bool": ir.IntType(1),
    "u8": ir.IntType(8),
    "i32": ir.IntType(32),
    "i64": ir.IntType(64),
    "f32": ir.FloatType(),
    "f64": ir.DoubleType(),
}
_BITS = {"bool": 1, "u8": 8, "i32": 32, "i64": 64, "f32": 32, "f64": 64}


def _is_float(dtype: str) -> bool:
    return dtype in ("f32", "f64")


def _type(dtype: str, lanes: int) -> ir.Type:
    return _TYPES[dtype] if lanes == 1 else ir.VectorType(_TYPES[dtype], lanes)


@dataclass(eq=False)
class Value:
    """A number, or a vector of `lanes` numbers, that the compiled function will compute.

    Each operator is one instruction that rounds as C does. None is fused or reordered.
    """

    code: Code
    llvm: ir.Value
    dtype: str
    lanes: int = 1

    def __add__(self, other: Operand) -> Value:
        return self._apply("add", "fadd", other)

    def __sub__(self, other: Operand) -> Value:
        return self._apply("sub", "fsub", other)

    def __rsub__(self, other: float) -> Value:
        return self.code.constant(self.dtype, other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._apply("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._apply("sdiv", "fdiv", other)

    def __and__(self, other: Operand) -> Value:
        return self._apply("and_", "", other)

    def __or__(self, other: Operand) -> Value:
        return self._apply("or_", "", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._apply("shl", "", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._apply("ashr", "", other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def choose(self, if_true: Operand, if_false: Operand) -> Value:
        """Selects by this condition in each lane, as `torch.where` does.

        One of the two choices may be a plain number.
        """
        if isinstance(if_true, Value):
            first, second = if_true._match(if_false)
        else:
            assert isinstance(if_false, Value)
            second, first = if_false._match(if_true)
        return first._like(self.code.builder.select(self.llvm, first.llvm, second.llvm))

    def at_most(self, limit: Operand) -> Value:
        return (self < limit).choose(self, limit)

    def at_least(self, limit: Operand) -> Value:
        return (self > limit).choose(self, limit)

    def clip(self, low: Operand, high: Operand) -> Value:
        return self.at_least(low).at_most(high)

    def to(self, dtype: str) -> Value:
        """Converts as a cast in C does. A float must fit the integer that it becomes."""
        widens = _BITS[dtype] > _BITS[self.dtype]
        # Bytes and floats meet by way of i32, for which the processor has instructions.
        if {self.dtype, dtype} in ({"u8", "f32"}, {"u8", "f64"}):
            return self.to("i32").to(dtype)
        if self.dtype == "u8":
            instruction = "zext"
        elif _is_float(self.dtype) and _is_float(dtype):
            instruction = "fpext" if widens else "fptrunc"
        elif _is_float(self.dtype):
            instruction = "fptosi"
        elif _is_float(dtype):
            instruction = "sitofp"
        else:
            instruction = "sext" if widens else "trunc"
        converted = getattr(self.code.builder, instruction)(self.llvm, _type(dtype, self.lanes))
        return Value(self.code, converted, dtype, self.lanes)

    def fma(self, factor: Operand, term: Value) -> Value:
        """Computes `self * factor + term` with one rounding. Use it only where the library does."""
        left, right = self._match(factor)
        return self.code.intrinsic("fma", left, right, term.broadcast(left.lanes))

    def floor(self) -> Value:
        return self.code.intrinsic("floor", self)

    def view(self, dtype: str) -> Value:
        """Reads the same bits as numbers of another dtype."""
        lanes = self.lanes * _BITS[self.dtype] // _BITS[dtype]
        bits = self.code.builder.bitcast(self.llvm, _type(dtype, lanes))
        return Value(self.code, bits, dtype, lanes)

    def take(self, lanes: Iterable[int], more: Value | None = None) -> Value:
        """Makes a vector of the given lanes. The lanes of `more` are numbered after this one's."""
        builder = self.code.builder
        indices = [_TYPES["i32"](lane) for lane in lanes]
        if len(indices) == 1:
            return Value(self.code, builder.extract_element(self.llvm, indices[0]), self.dtype)
        mask = ir.Constant(_type("i32", len(indices)), indices)
        second = self if more is None else more
        taken = builder.shuffle_vector(self.llvm, second.llvm, mask)
        return Value(self.code, taken, self.dtype, len(indices))

    def concat(self, other: Value) -> Value:
        """Appends a vector of the same length."""
        return self.take(range(2 * self.lanes), other)

    def broadcast(self, lanes: int) -> Value:
        """Repeats this number in each lane of a vector. A vector stays as it is."""
        if self.lanes == lanes:
            return self
        empty = ir.Constant(_type(self.dtype, lanes), None)
        first = self.code.builder.insert_element(empty, self.llvm, _TYPES["i32"](0))
        return Value(self.code, first, self.dtype, lanes).take([0] * lanes)

    def _like(self, llvm: ir.Value) -> Value:
        return Value(self.code, llvm, self.dtype, self.lanes)

    def _match(self, other: Operand) -> tuple[Value, Value]:
        """Brings both operands to the same number of lanes."""
        if not isinstance(other, Value):
            other = self.code.constant(self.dtype, other, self.lanes)
        lanes = max(self.lanes, other.lanes)
        return self.broadcast(lanes), other.broadcast(lanes)

    def _apply(self, for_integers: str, for_floats: str, other: Operand) -> Value:
        left, right = self._match(other)
        name = for_floats if _is_float(self.dtype) else for_integers
        instruction = getattr(self.code.builder, name)
        return left._like(instruction(left.llvm, right.llvm))

    def _compare(self, operator: str, other: Operand) -> Value:
        left, right = self._match(other)
        builder = self.code.builder
        compare = builder.fcmp_ordered if _is_float(self.dtype) else builder.icmp_signed
        return Value(self.code, compare(operator, left.llvm, right.llvm), "bool", left.lanes)


Operand: TypeAlias = Value | float
# The annotations by which a function that is to be compiled declares its arguments.
Int: TypeAlias = Value
Float: TypeAlias = Value
Double: TypeAlias = Value


@dataclass
class Loop:
    """A loop's index, and the values that one iteration hands to the next, such as a running sum.

    The body assigns `carried` anew. After the loop, it holds what the last iteration left.
    """

    index: Value
    carried: list[Value]


class Code:
    """One function that is being written. It returns an i64."""

    def __init__(self, name: str, argument_dtypes: Sequence[str]) -> None:
        self.module = ir.Module()
        signature = ir.FunctionType(_TYPES["i64"], [_TYPES[dtype] for dtype in argument_dtypes])
        function = ir.Function(self.module, signature, name)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        pairs = zip(function.args, argument_dtypes, strict=True)
        self.arguments = [Value(self, argument, dtype) for argument, dtype in pairs]

    def constant(self, dtype: str, number: float, lanes: int = 1) -> Value:
        if lanes > 1:
            return self.vector(dtype, [number] * lanes)
        if _is_float(dtype):
            number = float(number)
        return Value(self, _TYPES[dtype](number), dtype)

    def vector(self, dtype: str, numbers: Iterable[float]) -> Value:
        lanes = [self.constant(dtype, number).llvm for number in numbers]
        return Value(self, ir.Constant(_type(dtype, len(lanes)), lanes), dtype, len(lanes))

    def load(self, dtype: str, address: Value, lanes: int = 1) -> Value:
        pointer = self.builder.inttoptr(address.llvm, _type(dtype, lanes).as_pointer())
        return Value(self, self.builder.load(pointer, align=1), dtype, lanes)

    def store(self, address: Value, value: Value) -> None:
        pointer = self.builder.inttoptr(address.llvm, value.llvm.type.as_pointer())
        self.builder.store(value.llvm, pointer, align=1)

    def row(self, rows: Value, index: Value) -> Value:
        """Loads the address of a row from a table of such addresses."""
        return self.load("i64", rows + index * 8)

    def call(self, address: Value, argument: Value) -> Value:
        """Calls a C function that returns the type that it takes."""
        signature = ir.FunctionType(argument.llvm.type, [argument.llvm.type])
        function = self.builder.inttoptr(address.llvm, signature.as_pointer())
        return argument._like(self.builder.call(function, [argument.llvm]))

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """Applies one of LLVM's operations on floats, such as `floor`, to values of one type."""
        first = arguments[0]
        vector = f"v{first.lanes}" if first.lanes > 1 else ""
        symbol = f"llvm.{name}.{vector}{first.dtype}"
        if symbol not in self.module.globals:
            signature = ir.FunctionType(first.llvm.type, [first.llvm.type] * len(arguments))
            ir.Function(self.module, signature, symbol)
        operands = [argument.llvm for argument in arguments]
        return first._like(self.builder.call(self.module.globals[symbol], operands))

    @contextmanager
    def loop(self, stop: Value, step: int = 1, carry: Sequence[Value] = ()) -> Iterator[Loop]:
        """Repeats the body for each index in `range(0, stop, step)`.

        `carry` holds the first values of the loop's `carried`.
        """
        builder = self.builder
        before = builder.block
        head = builder.append_basic_block()
        body = builder.append_basic_block()
        after = builder.append_basic_block()
        builder.branch(head)
        builder.position_at_end(head)
        initial = [self.constant("i64", 0), *carry]
        current = [value._like(builder.phi(value.llvm.type)) for value in initial]
        index = current[0]
        builder.cbranch((index < stop).llvm, body, after)

        builder.position_at_end(body)
        loop = Loop(index, current[1:])
        yield loop
        following = [index + step, *loop.carried]
        for phi, first, later in zip(current, initial, following, strict=True):
            phi.llvm.add_incoming(first.llvm, before)
            phi.llvm.add_incoming(later.llvm, builder.block)
        builder.branch(head)
        builder.position_at_end(after)
        loop.carried = current[1:]

    @contextmanager
    def each(self, stop: Value) -> Iterator[Value]:
        """Repeats the body for each index in `range(stop)`."""
        with self.loop(stop) as loop:
            yield loop.index

    @contextmanager
    def chunks(self, length: Value, size: int) -> Iterator[Value]:
        """Repeats the body at the start of each chunk of `size` items, out of `length`.

        The last chunk overlaps the one before, so that it ends with the items. So `length` must be
        at least `size`, and the body must not read what it writes.
        """
        last = length - size
        with self.loop(length, size) as loop:
            yield loop.index.at_most(last)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Runs the body only if the condition holds."""
        with self.builder.if_then(condition.llvm):
            yield

    def finish(self, result: Value | None) -> str:
        """Ends the function, and returns its IR."""
        if result is None:
            result = self.constant("i64", 0)
        self.builder.ret(result.llvm)
        return str(self.module)
