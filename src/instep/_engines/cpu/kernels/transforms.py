"""A small matrix applied along the first axis of a large array.

A library's GEMM is several times slower at this shape, whose few rows lie far apart and crowd one cache set.
Here they are first copied side by side, a stretch of columns at a time.
"""

from instep._engines.cpu.kernels.products import transposed_product
from instep._jit.flow import Record, blocks, loop
from instep._jit.values import Int, Reals, target

COLUMNS = 256


class Transform(Record):
    """out (m, n) = matrix (k, m).T @ given (k, n), for the columns from `begin` to `end`: whole panels."""

    m: Int
    n: Int
    k: Int
    begin: Int
    end: Int
    matrix: Reals
    given: Reals
    out: Reals
    stretch: Reals  # (k, COLUMNS + padding)


def transform(job: Transform) -> None:
    row, panel = COLUMNS + target().padding, target().panel
    for column, count in blocks(job.end, COLUMNS, start=job.begin):
        for line in loop(job.k):
            for at in loop(count, step=panel):
                job.stretch[line * row + at] = job.given[line * job.n + column + at, panel]
        transposed_product(
            job.m, count, job.k, job.matrix, job.m, job.stretch, row, job.out + column, job.n, 0
        )
