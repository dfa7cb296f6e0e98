"""`stgcn` as a plain module: temporal and graph convolutions over (features, time, nodes).

Every layer treats all times alike, which is what lets neighbouring windows share their work. Subtracting a
window's own last row would break that at the first ReLU, so the anchored network works on changes instead:
its first layer reads the difference of its two rows, and its outputs are changes that add up from the anchor.
Both are in units of change over one horizon.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from instep._base.errors import InputError
from instep._models.contract import ModelSpec
from instep._models.head import ANCHORED_GAIN
from instep._models.options import is_positive_whole, whole_option

CONTROL_STR = "TNTGT"
FIRST_CHANNELS = 16
GRAPH_PASSES = {"G": 2, "S": 1}
NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Block:
    letter: str
    channels_in: int
    channels_out: int
    taps: int = 1
    dilation: int = 1


@dataclass(frozen=True)
class Plan:
    """The checked shape of the network. `closing` is the wide temporal convolution after the blocks."""

    features: int
    nodes: int
    blocks: tuple[Block, ...]
    closing: Block


class GraphConv(nn.Linear):
    def spread(self, x: torch.Tensor, graph: torch.Tensor) -> torch.Tensor:
        return self((x @ graph).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ChannelNorm(nn.LayerNorm):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Stgcn(nn.Module):
    graph: torch.Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.plan, self.on_changes, self.horizon = plan(spec), spec.anchor, spec.horizon
        self.register_buffer("graph", normalised_graph(spec), persistent=False)
        self.blocks = nn.ModuleList(map(_layer, self.plan.blocks))
        self.closing = _layer(self.plan.closing)
        self.norm = ChannelNorm(self.plan.closing.channels_out, NORM_EPSILON)
        self.head = nn.Conv2d(self.plan.closing.channels_out, self.plan.features, 1)
        if spec.anchor and self.head.bias is not None:
            self.head.weight.data.mul_(ANCHORED_GAIN)
            self.head.bias.data.zero_()

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        if self.on_changes:
            windows = (windows[:, 1:] - windows[:, :-1]) * self.horizon
        x = windows.unflatten(2, (self.plan.features, self.plan.nodes)).transpose(1, 2)
        for block, layer in zip(self.plan.blocks, self.blocks, strict=True):
            if isinstance(layer, GraphConv):
                for _ in range(GRAPH_PASSES[block.letter]):
                    x = layer.spread(x, self.graph).relu()
            else:
                x = layer(x).relu() if block.letter == "T" else layer(x)
        output = self.head(self.norm(self.closing(x))).transpose(1, 2).flatten(2)
        return (output / self.horizon).cumsum(1) if self.on_changes else output


def plan(spec: ModelSpec) -> Plan:
    features, nodes = _features_and_nodes(spec)
    control = _control_str(spec)
    temporal = control.count("T")
    width = spec.lookback - spec.horizon + 2 - 2**temporal
    if width < 1:
        raise InputError(
            f"lookback is {spec.lookback}, but stgcn with control_str {control!r} needs at least "
            f"{spec.horizon + 2**temporal - 1} for a horizon of {spec.horizon}. "
            "Raise lookback or lower horizon."
        )
    channels, level, blocks = _channels(spec, features, temporal), 0, []
    for letter in control:
        if letter == "T":
            taps = 1 if spec.anchor and not level else 2
            blocks.append(Block(letter, channels[level], channels[level + 1], taps, dilation=2**level))
            level += 1
        else:
            blocks.append(Block(letter, channels[level], channels[level]))
    return Plan(features, nodes, tuple(blocks), Block("T", channels[level], channels[level], width))


def normalised_graph(spec: ModelSpec) -> torch.Tensor:
    """D^-1/2 A D^-1/2 in float32, where D holds the degrees."""
    assert spec.adjacency is not None
    degrees = spec.adjacency.sum(axis=1)
    weights = 1 / np.sqrt(np.where(degrees > 0, degrees, 1))
    return torch.tensor(weights[:, None] * spec.adjacency * weights, dtype=torch.float32)


def _layer(block: Block) -> nn.Module:
    if block.letter == "T":
        return nn.Conv2d(block.channels_in, block.channels_out, (block.taps, 1), dilation=(block.dilation, 1))
    if block.letter == "N":
        return ChannelNorm(block.channels_in, NORM_EPSILON)
    layer = GraphConv(block.channels_in, block.channels_out)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _features_and_nodes(spec: ModelSpec) -> tuple[int, int]:
    graph = spec.adjacency
    if graph is None:
        raise InputError(
            "The model stgcn needs a graph, and the data has none. Give it as the setting graph: "
            "a CSV of from,to,cost with nodes from 0, or an adjacency matrix."
        )
    if graph.ndim != 2 or not graph.size or not np.isfinite(graph).all() or (graph < 0).any():
        raise InputError("The graph must be a matrix of finite weights, none negative. Check its file.")
    if not np.array_equal(graph, graph.T):
        raise InputError(
            "The graph must be undirected: a square matrix equal to its transpose. Check its file."
        )
    nodes = len(graph)
    features = whole_option(spec, "features") or max(1, spec.columns // nodes)
    if features * nodes != spec.columns:
        raise InputError(
            f"The graph has {nodes} nodes, so {features} feature(s) each make {features * nodes} columns, "
            f"but the data has {spec.columns}. Give a graph with a node for each site, or choose the columns."
        )
    return features, nodes


def _control_str(spec: ModelSpec) -> str:
    control = spec.options.get("control_str") or CONTROL_STR
    if not isinstance(control, str) or set(control) - set("TNGS"):
        raise InputError(
            f"control_str is {control!r}. It takes the letters T (temporal convolution), N (norm), "
            f"G (two graph convolutions) and S (one), as in {CONTROL_STR!r}."
        )
    if spec.anchor and control[0] != "T":
        raise InputError(f"control_str is {control!r}. Begin it with T, or turn the anchor off.")
    return control


def _channels(spec: ModelSpec, features: int, temporal: int) -> list[int]:
    usual = [features, *(FIRST_CHANNELS * 2 ** min(level, 2) for level in range(temporal))]
    channels = spec.options.get("channels") or usual
    listed = isinstance(channels, list | tuple) and all(map(is_positive_whole, channels))
    if not listed or len(channels) <= temporal or channels[0] != features:
        raise InputError(
            f"channels is {channels!r}. It takes the number of features ({features}) and then a whole number "
            f"for each of the {temporal} T in control_str, as in {usual}."
        )
    return list(channels)
