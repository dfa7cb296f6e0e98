"""Put a column of 4- or 8-byte numbers in the order of the batches, straight from the decoded pieces.

Joining the pieces and calling Arrow's `take` reads at random from a whole window, which outgrows a core's own
cache. But a batch is sorted by lane. So the kernel goes through a few lanes at a time, a *block*, and lets
every batch take its rows from that.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Self

import numpy as np
import pyarrow as pa
from llvmlite import ir

from instep._base.errors import InputError
from instep._jit.calls import Entry, Filled, queue_of
from instep._jit.flow import Record, either, least, loop, repeat, when
from instep._jit.target import CACHE_LINE, this_cpu
from instep._jit.values import BYTE, LANE, WORD, Address, Int, Ints, Reals, Variable, emit, intrinsic
from instep.loader._batches.window_reads import Placement


class _Bytes(Address):
    @classmethod
    def from_word(cls, word: Any) -> Self:
        return cls(emit().inttoptr(word, BYTE.as_pointer()))

    def number(self, at: Int, width: int) -> Any:
        """The address of a number, where these bytes are numbers of `width` bytes each."""
        return emit().bitcast((self + at * width).llvm, ir.IntType(8 * width).as_pointer())


class _Job(Record):
    width: Int
    pieces: Ints  # an address and a number of rows for each
    blocks: Int
    block_edges: Ints
    batches: Int
    batch_edges: Ints
    cursors: Ints  # how far each batch is filled
    index: _Bytes  # 32 bits each
    scratch: _Bytes
    out: _Bytes  # begins a cache line, as Arrow's buffers do


def _gather(job: _Job) -> None:
    for wide in either(job.width.equals(8)):
        width = 8 if wide else 4
        piece, used = Variable(job.pieces), Variable(Int.of(0))
        for block in loop(job.blocks):
            first, stop = job.block_edges[block], job.block_edges[block + 1]
            rows = _next_block(piece, used, stop - first, width, job.scratch)
            coming = Variable(rows + (stop - first) * width)
            for batch in loop(job.batches):
                _fill(job, batch, rows + first * -width, stop, width, coming)
    emit().fence("seq_cst")  # stores that pass the cache by are not ordered otherwise


def _next_block(piece: Variable[Ints], used: Variable[Int], rows: Int, width: int, scratch: _Bytes) -> _Bytes:
    """The next rows of the pieces: in place if one piece has them all, and else joined in the scratch."""
    found, done = Variable(scratch), Variable(Int.of(0))
    for _ in repeat(lambda: done.value < rows):
        count = least(piece.value[1] - used.value, rows - done.value)
        source = _Bytes.from_word(piece.value[0].llvm) + used.value * width
        for whole in either(count.equals(rows)):
            if whole:
                found.value = source
            else:
                copy = (scratch + done.value * width).llvm, source.llvm, (count * width).llvm
                intrinsic("llvm.memcpy.p0.p0.i64", ir.VoidType(), *copy, ir.IntType(1)(0))
        done.value, used.value = done.value + count, used.value + count
        with when(used.value.equals(piece.value[1])):
            piece.value, used.value = piece.value + 2, Int.of(0)
    return found.value


def _fill(job: _Job, batch: Int, rows: _Bytes, stop: Int, width: int, coming: Variable[_Bytes]) -> None:
    """Give a batch its next rows, up to the row `stop`, while the block that is `coming` is fetched."""
    at, end, line = Variable(job.cursors[batch]), job.batch_edges[batch + 1], CACHE_LINE // width
    ahead = 2 * (end - job.batch_edges[batch])

    def row(place: Int) -> Int:
        return Int(emit().zext(emit().load(job.index.number(place, 4)), WORD))

    def in_block(place: Int) -> Int:
        return (place < end) & (row(least(place, end - 1)) < stop)

    def value(place: Int) -> Any:
        return emit().load(rows.number(row(place), width), align=1)

    def one_by_one(test: Callable[[], Int]) -> None:
        for _ in repeat(test):
            emit().store(value(at.value), job.out.number(at.value, width))
            at.value += 1

    one_by_one(lambda: ((at.value & (line - 1)) > 0) & in_block(at.value))
    for _ in repeat(lambda: in_block(at.value + (line - 1))):
        Reals(job.index.number(at.value + ahead, 4)).prefetch(0)
        Reals(coming.value.llvm).prefetch(0, level=2)
        vector = ir.Constant(ir.VectorType(ir.IntType(8 * width), line), ir.Undefined)
        for step in range(line):
            vector = emit().insert_element(vector, value(at.value + step), LANE(step))
        place = emit().bitcast(job.out.number(at.value, width), vector.type.as_pointer())
        # A whole line that passes the cache by need not be read from memory first.
        store = emit().store(vector, place, align=CACHE_LINE)
        store.set_metadata("nontemporal", emit().module.add_metadata([LANE(1)]))
        at.value, coming.value = at.value + line, coming.value + CACHE_LINE
    one_by_one(lambda: in_block(at.value))
    job.cursors[batch] = at.value


@cache
def _entry() -> Entry | None:
    with suppress(InputError):  # the system forbids compiled code
        return Entry(_gather, this_cpu("fp32"))
    return None


def gathered(pieces: Sequence[pa.Array], placement: Placement) -> pa.Array | None:
    """The rows at `placement.index` of the pieces laid end to end, or None if this is work for Arrow."""
    entry, index = _entry(), placement.index
    if not (entry and len(index) and index.dtype == np.int32) or any(piece.null_count for piece in pieces):
        return None
    kind, blocks = pieces[0].type, placement.block_edges
    if sum(map(len, pieces)) != blocks[-1]:  # the kernel checks no bounds
        raise RuntimeError(f"{sum(map(len, pieces))} rows were decoded for a window of {blocks[-1]}")
    width = kind.bit_width // 8
    out = pa.allocate_buffer(len(index) * width)
    places = [
        (piece.buffers()[1].address + piece.offset * width, len(piece)) for piece in pieces if len(piece)
    ]
    job = Filled(
        _Job,
        width=width,
        pieces=np.array(places, np.int64),
        blocks=len(blocks) - 1,
        block_edges=blocks,
        batches=len(placement.batch_edges) - 1,
        batch_edges=placement.batch_edges,
        cursors=placement.batch_edges.copy(),
        index=index,
        scratch=np.empty(np.diff(blocks).max() * width, np.uint8),
        out=out.address,
    )
    entry.run(queue_of([job]))
    return pa.Array.from_buffers(kind, len(index), [None, out])
