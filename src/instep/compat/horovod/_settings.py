"""How gradients are to be reduced: the arguments that every optimizer and tape shares, checked once."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from instep._base.errors import InputError
from instep.compat.horovod._operations import ReduceOp, reduce_op
from instep.compat.horovod._session import ProcessSet, session


@dataclass(frozen=True)
class Reduction:
    compression: Any
    op: ReduceOp
    predivide: float
    sparse_as_dense: bool
    process_set: ProcessSet

    def __post_init__(self) -> None:
        session()
        object.__setattr__(self, "op", reduce_op(self.op))
        if self.predivide != 1 and (self.op != ReduceOp.Average or not self.predivide > 0):
            raise InputError(
                f"gradient_predivide_factor is {self.predivide!r} with op={self.op.name}. "
                "It must be above 0, and goes only with op=hvd.Average."
            )

    @property
    def factors(self) -> tuple[float, float]:
        """Before and after the sum."""
        return 1 / self.predivide, self.predivide

    @property
    def has_peers(self) -> bool:
        """A rank outside the process set keeps its own gradients."""
        return self.process_set.included() and len(self.process_set.ranks) > 1


def check_passes(passes: Any) -> int:
    if not isinstance(passes, Integral) or int(passes) < 1:
        raise InputError(f"backward_passes_per_step is {passes!r}. Give a whole number from 1.")
    return int(passes)
