"""`mlp` as a module that learns. Its layers and its forward pass are in formulas/mlp.py."""

import torch
from torch import nn

from instep._models.contract import ModelSpec
from instep._models.formulas.mlp import MlpLayout, constants


class Mlp(MlpLayout, nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        for name, value in constants(spec).items():
            self.register_buffer(name, torch.from_numpy(value), persistent=False)
        self.lay_out(spec, nn)
        self.lead = nn.Parameter(torch.zeros(spec.horizon, self.first.out_features))
        rows = self.pooling.shape[1]
        # So a mask that training never showed changes nothing.
        of_the_mask = self.encoder.get_parameter("0.weight")[:, rows : 2 * rows]
        for start_at_zero in (of_the_mask, self.linear.weight, self.last.weight, self.last.bias):
            nn.init.zeros_(start_at_zero)
