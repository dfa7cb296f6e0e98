"""Chronos-2's encoder with 16-bit products, and without the work that cannot reach the forecast.

A lone variable attends only to itself, so its four matrices across variables fold into one. After the last
attention along time, only the horizon's tokens go on. Each normalisation is part of the product after it.
"""

import copy
from functools import cache, cached_property
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from instep._engines.cpu.kernels.int16 import Int16Linear, runs_on
from instep._jit.target import Target, this_cpu
from instep._models.contract import ModelSpec
from instep._models.pretrained import Chronos
from instep._models.solver import FixedModel


def fast_chronos(spec: ModelSpec, module: Chronos, precision: str) -> FixedModel:
    cpu, fixed = this_cpu("fp32"), FixedModel(spec, module)
    if (
        precision == "fp64"
        or not module.is_chronos_2
        or not runs_on(cpu)
        or not _fits(module.pipeline.model, cpu)
    ):
        return fixed
    plain, module.pipeline = module.pipeline.model, copy.copy(module.pipeline)
    embedding, layers = _packed(plain, cpu)
    ahead = -(-spec.horizon // module.pipeline.model_output_patch_size)
    # Its scaling, patches and output layer stay the package's own. Other members share the plain model.
    module.pipeline.model = copy.copy(plain)
    module.pipeline.model._modules = plain._modules | {
        "input_patch_embedding": embedding,
        "encoder": _Encoder(plain.encoder, layers, ahead),
    }
    fixed.engine = "fast"
    return fixed


def _fits(model: Any, cpu: Target) -> bool:
    sizes = model.config
    return (
        sizes.dense_act_fn == "relu"
        and model.dtype == torch.float32
        and all(width % cpu.panel == 0 for width in (sizes.d_model, sizes.d_ff, sizes.num_heads * sizes.d_kv))
        and model.chronos_config.input_patch_size % cpu.lanes == 0
    )


@cache
def _packed(model: Any, cpu: Target) -> tuple["_Embedding", list["_Layer"]]:
    layers = [_Layer(cpu, *block.layer) for block in model.encoder.block]
    return _Embedding(cpu, model.input_patch_embedding), layers


class _Embedding(torch.nn.Module):
    def __init__(self, cpu: Target, plain: Any) -> None:
        super().__init__()
        self.hidden = Int16Linear(cpu, plain.hidden_layer.weight, plain.hidden_layer.bias, relu=True)
        self.output = Int16Linear(cpu, plain.output_layer.weight, plain.output_layer.bias)
        self.direct = Int16Linear(cpu, plain.residual_layer.weight, plain.residual_layer.bias)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.output(self.hidden(patches), add_to=self.direct(patches))


class _Encoder(torch.nn.Module):
    """Takes the package's arguments, for groups of one size that lie one after another."""

    def __init__(self, plain: Any, layers: list["_Layer"], ahead: int) -> None:
        super().__init__()
        self._layers, self._ahead, self._norm = layers, ahead, plain.final_layer_norm
        self._rates = plain.block[0].layer[0].self_attention.rope_embed.inv_freq

    def forward(
        self, inputs_embeds: torch.Tensor, group_ids: torch.Tensor, attention_mask: torch.Tensor, **_: Any
    ) -> Any:
        from chronos.chronos2.model import Chronos2EncoderOutput

        windows, tokens = int(group_ids[-1]) + 1, inputs_embeds.shape[1]
        x, seen = (
            own.unflatten(0, (windows, -1)).transpose(0, 1).contiguous()
            for own in (inputs_embeds, attention_mask)
        )
        hidden = (1 - seen.float()) * torch.finfo(torch.float32).min
        turns = torch.exp(1j * torch.arange(tokens)[:, None, None, None] * self._rates)
        for layer in self._layers:
            x = layer(x, hidden, turns, self._ahead if layer is self._layers[-1] else tokens)
        x = self._norm(x).transpose(0, 1).flatten(0, 1)
        return Chronos2EncoderOutput(last_hidden_state=pad(x, (0, 0, tokens - self._ahead, 0)))


class _Layer:
    def __init__(self, cpu: Target, in_time: Any, across: Any, feed_forward: Any) -> None:
        self._cpu, self._across, own = cpu, across, in_time.self_attention
        self._heads = own.n_heads
        # The two numbers that a position rotates together become neighbours: one complex number.
        q, k = (
            m.weight.unflatten(0, (own.n_heads, 2, -1)).transpose(1, 2).flatten(0, 2) for m in (own.q, own.k)
        )
        self._time_in = self._normalising(in_time, torch.cat([q, k, own.v.weight]))
        self._time_out = Int16Linear(cpu, own.o.weight)
        self._up = self._normalising(feed_forward, feed_forward.mlp.wi.weight, relu=True)
        self._down = Int16Linear(cpu, feed_forward.mlp.wo.weight)

    def __call__(self, x: torch.Tensor, hidden: torch.Tensor, turns: torch.Tensor, kept: int) -> torch.Tensor:
        """`x` is (variables, windows, tokens, width), and is overwritten. Returns its last `kept` tokens.

        `hidden` is added to the attention that each token gets.
        """
        qkv = self._time_in(x).flatten(0, 1).unflatten(2, (3, self._heads, -1))
        torch.view_as_complex(qkv[:, :, :2].unflatten(4, (-1, 2))).mul_(turns)
        found = _attended(qkv, hidden.flatten(0, 1), kept)
        x = self._time_out(found, add_to=x[:, :, -kept:].contiguous())
        if len(x) == 1:
            x = self._alone(x, add_to=x.clone())
        else:
            into, out = self._together
            qkv = into(x).flatten(1, 2).transpose(0, 1).unflatten(2, (3, self._heads, -1))
            found = _attended(qkv, hidden[:, :, -kept:].flatten(1).T.contiguous(), len(x))
            x = out(found.transpose(0, 1), add_to=x)
        return self._down(self._up(x), add_to=x)

    @cached_property
    def _alone(self) -> Int16Linear:
        own = self._across.self_attention
        return self._normalising(self._across, own.o.weight @ own.v.weight)

    @cached_property
    def _together(self) -> tuple[Int16Linear, Int16Linear]:
        own = self._across.self_attention
        into = self._normalising(self._across, torch.cat([own.q.weight, own.k.weight, own.v.weight]))
        return into, Int16Linear(self._cpu, own.o.weight)

    def _normalising(self, part: Any, weight: torch.Tensor, *, relu: bool = False) -> Int16Linear:
        norm = part.layer_norm
        return Int16Linear(self._cpu, weight * norm.weight, epsilon=norm.variance_epsilon, relu=relu)


def _attended(qkv: torch.Tensor, hidden: torch.Tensor, kept: int) -> torch.Tensor:
    """From (sequences, places, 3, heads, width) to (sequences, the last `kept` places, heads * width)."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    found = scaled_dot_product_attention(q[:, :, -kept:], k, v, hidden[:, None, None], scale=1.0)
    return found.transpose(1, 2).flatten(2)
