"""Chronos-2 (Ansari et al., 2025) as a member: a pretrained model that forecasts with no training.

Its own weights stay where they came from. A run stores only those that fine-tuning changed.
"""

import copy
from functools import cache
from pathlib import Path
from typing import Any

import torch

from instep._base.errors import InputError
from instep._base.extras import require
from instep._base.spelling import setting
from instep._models.arrays import joined
from instep._models.blend import level_shares
from instep._models.contract import ModelSpec

DEFAULT = "amazon/chronos-2"
_TOKENS_AT_ONCE = 1024
_TUNED = ("layer_norm", "output_patch_embedding.output_layer", "output_patch_embedding.residual_layer")


class Chronos(torch.nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, self.name = spec, spec.options.get("pretrained") or DEFAULT
        self.pipeline = _load(self.name)  # not a module, so it stays out of the stored weights
        self.is_chronos_2 = hasattr(self.pipeline, "model_output_patch_size")
        if not self.is_chronos_2 and (spec.past or spec.known or spec.options.get("finetune")):
            raise InputError(f"{self.name} takes no inputs and is not fine-tuned here. Use {DEFAULT}.")
        if spec.options.get("finetune"):
            self.pipeline = copy.deepcopy(self.pipeline)
            named = self.pipeline.model.named_parameters()
            tuned = [value for name, value in named if any(part in name for part in _TUNED)]
            self.tuned = torch.nn.ParameterList(tuned).requires_grad_(True)

    def forward(
        self, windows: torch.Tensor, observed: torch.Tensor, past: torch.Tensor, known: torch.Tensor
    ) -> torch.Tensor:
        lookback, columns = self.spec.lookback, windows.shape[2]
        begun = observed.any(2, keepdim=True).cumsum(1) > 0
        history = joined(windows.masked_fill(~observed, torch.nan), past, known[:, :lookback])
        history = history.masked_fill(~begun, torch.nan).transpose(1, 2)
        # Only the known inputs have a future.
        ahead = torch.nn.functional.pad(
            known[:, lookback:].transpose(1, 2), (0, 0, columns + self.spec.past, 0), value=torch.nan
        )
        # Windows with as many patches go together, so that no time is spent on rows before a series began.
        patch = self.pipeline.model.chronos_config.input_patch_size
        patches, order = (-(-begun.sum((1, 2)).clamp_min(1) // patch)).sort(stable=True)
        lengths, counts = (own.tolist() for own in patches.unique_consecutive(return_counts=True))
        pieces = []
        for length, alike in zip(lengths, order.split(counts), strict=True):
            tokens = history.shape[1] * (length + 2 + self.spec.horizon // patch)
            for some in alike.split(max(1, _TOKENS_AT_ONCE // tokens)):
                pieces.append(self._quantiles(history[some, :, -length * patch :], ahead[some])[:, :columns])
        own = torch.cat(pieces)[order.argsort()].permute(0, 3, 1, 2).sort(-1).values
        median = own[..., self.pipeline.quantiles.index(0.5), None]
        return median + (own - median) @ own.new_tensor(
            level_shares(self.pipeline.quantiles, self.spec.quantiles)
        )

    def _quantiles(self, history: torch.Tensor, ahead: torch.Tensor) -> torch.Tensor:
        """(windows, variables, quantiles, horizon). A window's variables attend only to each other."""
        count, variables, _ = history.shape
        horizon, model = self.spec.horizon, self.pipeline.model.to(history.device)
        if not self.is_chronos_2:
            made = self.pipeline.predict(history.flatten(0, 1), horizon, limit_prediction_length=False)
            return made.to(history).unflatten(0, (count, variables))
        if horizon > self.pipeline.model_prediction_length:
            raise InputError(
                f"{self.name} forecasts up to {self.pipeline.model_prediction_length} rows, "
                "and the horizon is "
                f"{horizon}. Train with a shorter one, and ask for more when you predict."
            )
        made = model(
            context=history.flatten(0, 1),
            group_ids=torch.arange(count, device=history.device).repeat_interleave(variables),
            future_covariates=ahead.flatten(0, 1),
            num_output_patches=-(-horizon // self.pipeline.model_output_patch_size),
        )
        return made.quantile_preds[..., :horizon].unflatten(0, (count, variables))


@cache
def _load(name: str) -> Any:
    chronos = require("chronos", extra="pretrained", purpose="A pretrained model")
    from transformers.utils import logging as their_logging

    their_logging.disable_progress_bar()
    try:
        pipeline = chronos.BaseChronosPipeline.from_pretrained(name, use_safetensors=True)
    except (OSError, ValueError) as error:
        cause = (
            "it holds no such model"
            if Path(name).exists()
            else "it is no folder, and the hub did not give it"
        )
        raise InputError(
            f"the pretrained model {name} cannot be loaded: {cause} ({str(error).splitlines()[0]}). "
            f"On a machine with a network, run `hf download {DEFAULT} --local-dir FOLDER`. Then copy that "
            f"folder here, and train with {setting('pretrained', 'FOLDER')}."
        ) from error
    pipeline.model.eval().requires_grad_(False)
    return pipeline
