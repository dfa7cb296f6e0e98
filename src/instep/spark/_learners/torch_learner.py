"""A user's torch module, optimizer and losses, as the shared loop wants them."""

import copy
import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from instep._base.errors import InputError
from instep.spark._freezing import Frozen, freeze
from instep.spark._learners.feed import Slice
from instep.spark._learners.learner import RowLearner, means
from instep.spark._learners.torch_network import TorchNetwork
from instep.spark._learners.torch_norms import Norms
from instep.spark._settings import one_each

_CLASS_LOSSES = (torch.nn.CrossEntropyLoss, torch.nn.NLLLoss, torch.nn.MultiMarginLoss)
_CLASS_FUNCTIONS = (functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss)
_OTHER_STATE = "optimizer.json"


class TorchLearner(RowLearner):
    def prepare(self, row_shapes: Mapping[str, list[int]]) -> None:
        objects, labels = self.objects, self.settings.labels
        self._network = TorchNetwork(objects["model"], self.world.device, bool(self.settings.input_shapes))
        self._module = self._network.module
        self._module.train()  # A module's own train() need not return the module.
        self._norms = Norms(self._module)
        self._optimizer = objects["optimizer"]
        self._bind_optimizer()
        self._scale_rates(self.settings.lr_scale)
        self._losses = [self._prepared(loss) for loss in one_each("loss", self._given_losses(), labels)]
        self._loss_weights = one_each("loss_weights", objects["loss_weights"] or 1.0, labels)
        self._metrics = {
            f"group_{number}_{label}": (place, metric)
            for number, group in enumerate(objects["metrics"] or [])
            for place, (label, metric) in enumerate(
                zip(labels, one_each("metrics", group, labels), strict=True)
            )
        }
        self.tallies = 2 + len(self._metrics)
        weights = list(self.trainable().values())
        self._keep_gradients_in(weights[0].new_zeros(sum(weight.numel() for weight in weights)))

    def trainable(self) -> dict[str, torch.Tensor]:
        return {name: weight for name, weight in self._module.named_parameters() if weight.requires_grad}

    def backward(self, samples: list[Slice], scale: float) -> Sequence[float]:
        self.gradient.zero_()
        sums = np.zeros(self.tallies)
        with self._norms.allowing_single_values() if self._norms else nullcontext():
            for rows in samples:
                loss, tallies = self._score(rows)
                (loss if scale == 1 else loss * scale).backward()
                sums += tallies
        return sums.tolist()

    def update(self, gradient: torch.Tensor, step: int) -> None:
        if gradient.data_ptr() != self.gradient.data_ptr():
            self._keep_gradients_in(gradient)  # The loop reduces there, so later steps copy nothing.
        self._optimizer.step()

    def end_epoch(self, epoch: int, totals: Sequence[float]) -> dict[str, Any]:
        self._norms.average(self.world, idle=self.train.pooled and self.world.rank > 0)
        loss, *metrics = means(totals)
        scores = dict(zip(self._metrics, metrics, strict=True))
        if self.val.steps:
            self._module.eval()
            with torch.no_grad():
                validated = self._validation_means(lambda rows: self._score(rows)[1])
            self._module.train()
            scores.update(zip([f"val_{name}" for name in ("loss", *self._metrics)], validated, strict=True))
        if self.world.rank == 0:
            for callback in self.objects["callbacks"] or []:
                callback({"epoch": epoch, "loss": loss, **scores})
        return scores

    def state(self) -> dict[str, torch.Tensor]:
        state = {f"weights/{name}": tensor for name, tensor in self._module.state_dict().items()}
        others: dict[str, Any] = {}
        for number, slots in self._optimizer.state_dict()["state"].items():
            for name, value in slots.items():
                (state if torch.is_tensor(value) else others)[f"optimizer/{number}/{name}"] = value
        return state | {_OTHER_STATE: torch.tensor(list(json.dumps(others).encode()), dtype=torch.uint8)}

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        weights, slots = {}, dict[int, dict[str, Any]]()
        for path, value in {**state, **json.loads(bytes(state[_OTHER_STATE].tolist()))}.items():
            owner, _, rest = path.partition("/")
            if owner == "weights":
                weights[rest] = value
            elif owner == "optimizer":
                number, _, name = rest.partition("/")
                slots.setdefault(int(number), {})[name] = value
        self._module.load_state_dict(weights)
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": slots})
        for rows in self.train.slices(0, self.train.positions(0))[:1]:  # In case no step remains.
            self._note_outputs([output.shape for output in self._network.predict(rows.features)], len(rows))
        self._module.train()

    def finish(self) -> Frozen | None:
        if self.world.rank:
            return None
        self._scale_rates(1 / self.settings.lr_scale)
        self._module.eval()
        return freeze({"model": self._module, "optimizer": self._optimizer})

    def _keep_gradients_in(self, flat: torch.Tensor) -> None:
        self.gradient, weights = flat, self.trainable().values()
        for weight, piece in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
            weight.grad = piece.view_as(weight)

    def _depends_on_batch(self) -> bool:
        if self._norms or any(getattr(loss, "weight", None) is not None for loss in self._losses):
            return True
        # Dropout may be a function, or lie inside another layer. Only a trial shows it.
        device = self._network.device
        generator = torch.get_rng_state if device == "cpu" else lambda: torch.cuda.get_rng_state(device)
        trial = TorchNetwork(freeze(self._module).thaw(), device, bool(self.settings.input_shapes))
        first_rows, before = self.train.slices(0, self.train.positions(0))[:1], generator()
        with torch.no_grad():
            for rows in first_rows:
                trial(rows.features)
        return not torch.equal(before, generator())

    def _traits(self) -> Iterable[object]:
        code = [getattr(getattr(loss, "__code__", None), "co_names", loss) for loss in self._losses]
        return self._module, self._optimizer, code, self._loss_weights, list(self._metrics)

    def _score(self, rows: Slice) -> tuple[torch.Tensor, list[float]]:
        """The slice's summed loss, and the sums for the tallies."""
        count, network = len(rows), self._network
        outputs = network(rows.features)
        if not self._widths[0]:
            self._note_outputs([output.shape for output in outputs], count)
        labelled = zip(self.settings.labels, rows.labels, outputs, self._losses, strict=True)
        targets = [self._target(*given) for given in labelled]
        terms = []
        for loss, share, output, target in zip(
            self._losses, self._loss_weights, outputs, targets, strict=True
        ):
            if rows.weights is not None:
                each = self._row_losses(loss, output, target, count)
                terms.append((each * torch.from_numpy(rows.weights).to(each)).sum() * share)
            elif getattr(loss, "reduction", None) == "sum":  # over a whole batch, or a worker's even share
                batch_rows = rows.batch_rows / self.settings.lr_scale
                terms.append(loss(output, target) * (share * batch_rows))
            else:
                value = loss(output, target)
                terms.append((value.mean() if value.ndim else value) * (share * count))
        total = sum(terms[1:], terms[0])
        tallies = [total.item(), count]
        for place, metric in self._metrics.values():
            tallies.append(float(metric(outputs[place].detach(), targets[place])) * count)
        return total, tallies

    def _target(self, name: str, label: Any, output: torch.Tensor, loss: Any) -> torch.Tensor:
        """Numbers in the output's shape and type, unless they are fewer than its own and name classes."""
        target = torch.from_numpy(label).to(self._network.device)
        if target.numel() == output.numel():
            return (target if self.settings.label_shapes else target.reshape(output.shape)).to(output.dtype)
        takes_classes = isinstance(loss, _CLASS_LOSSES) or loss in _CLASS_FUNCTIONS
        if takes_classes and output.ndim > 1:
            _check_classes(name, label, output.shape[1], getattr(loss, "ignore_index", -100))
        return target.to(torch.int64 if takes_classes or not target.is_floating_point() else output.dtype)

    def _row_losses(self, loss: Any, output: torch.Tensor, target: torch.Tensor, count: int) -> torch.Tensor:
        named = not isinstance(loss, torch.nn.Module) and "reduction" in inspect.signature(loss).parameters
        each = loss(output, target, reduction="none") if named else loss(output, target)
        if each.numel() % count:
            raise InputError(
                f"sample_weight_col needs a loss for each row, and gets the shape {list(each.shape)} "
                f"for {count} rows. Let it take the argument reduction, which will be 'none'."
            )
        return each.reshape(count, -1).mean(1)

    def _given_losses(self) -> Any:
        if not (constructors := self.objects["loss_constructors"]):
            return self.objects["loss"]
        offered = {"model": self._module, "optimizer": self._optimizer}
        losses = []
        for constructor in one_each("loss_constructors", constructors, self.settings.labels):
            parameters = inspect.signature(constructor).parameters
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            losses.append(constructor(**{k: v for k, v in offered.items() if takes_all or k in parameters}))
        return losses

    def _prepared(self, loss: Any) -> Any:
        if not isinstance(loss, torch.nn.Module):
            return loss
        if self.settings.weight and hasattr(loss, "reduction"):
            loss = copy.copy(loss)
            loss.reduction = "none"
        return loss.to(self._network.device)

    def _bind_optimizer(self) -> None:
        """An optimizer that was made for another module, as in a grid of models, takes this one's weights."""
        optimizer, own = self._optimizer, set(self._module.parameters())
        if all(weight in own for group in optimizer.param_groups for weight in group["params"]):
            optimizer.load_state_dict(optimizer.state_dict())  # Moves its state to the weights' device.
        elif len(optimizer.param_groups) == 1:
            optimizer.param_groups[0]["params"] = list(self._module.parameters())
            optimizer.param_groups[0].pop("param_names", None)
            optimizer.state.clear()
        else:
            raise InputError(
                "The optimizer holds weights that are not the model's. Make it from the model's."
            )

    def _scale_rates(self, factor: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = group["lr"] * factor


def _check_classes(name: str, label: Any, classes: int, ignored: int) -> None:
    if label.min() >= 0 and label.max() < classes:
        return
    outside = label[((label < 0) | (label >= classes)) & (label != ignored)]
    if outside.size:
        raise InputError(
            f"Column {name!r} holds the class {outside[0]:g}, and the model has {classes} outputs, for the "
            f"classes 0 to {classes - 1}. Number the labels from 0, or add outputs."
        )
