"""Make values smaller for the journey, in either framework."""

import sys
from typing import Any

import torch


class Compressor:
    """Subclass this for a scheme of your own. What `compress` gives must be fit to add up."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class _Half(Compressor):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        if isinstance(tensor, torch.Tensor):
            return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype
        half = sys.modules["tensorflow"].cast(tensor, "float16") if tensor.dtype.is_floating else tensor
        return half, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return (
            tensor.to(ctx)
            if isinstance(tensor, torch.Tensor)
            else sys.modules["tensorflow"].cast(tensor, ctx)
        )


class Compression:
    none = Compressor
    fp16 = _Half
