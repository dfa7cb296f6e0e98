"""Which samples each rank takes at each step. Everything here is a pure function of its arguments."""

from instep._base.order.batches import Order, Schedule, share
from instep._base.order.blocks import BlockOrder
from instep._base.order.dealt import DealtOrder
from instep._base.order.permutation import Permutation, derive_seed

__all__ = ["BlockOrder", "DealtOrder", "Order", "Permutation", "Schedule", "derive_seed", "share"]
