"""A script for Horovod's PyTorch API: python horovod_torch_script.py OUT.npz [timed]

It imports nothing of instep, and runs on Python 3.9. All values come from NumPy, whose streams do not depend
on torch's version. Rank 0 saves every rank's results as `same/NAME`, and its timings as `seconds/NAME`.
"""

import sys
from time import perf_counter

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn

hvd.init(process_sets="dynamic")
RANK, SIZE = hvd.rank(), hvd.size()
random = np.random.default_rng(RANK)
same, seconds = {}, {}


def draw(*shape):
    return torch.from_numpy(random.standard_normal(shape, np.float32))


def collectives():
    for op in ("Average", "Sum", "Min", "Max", "Product", "Adasum"):
        same[op] = hvd.allreduce(draw(50), op=getattr(hvd, op))
    same["whole mean"] = hvd.allreduce((10 * draw(50)).int())
    same["scaled"] = hvd.allreduce(draw(50), prescale_factor=0.5, postscale_factor=3.0)
    same["fp16"] = hvd.allreduce(draw(50), compression=hvd.Compression.fp16)
    calls = {
        "allreduce": lambda x: hvd.allreduce(x, op=hvd.Sum),
        "grouped": lambda x: torch.cat(hvd.grouped_allreduce([x, x * x])),
        "allgather": lambda x: hvd.allgather(x[: RANK + 1]),
        "broadcast": lambda x: hvd.broadcast(x, SIZE - 1),
        "alltoall": lambda x: hvd.alltoall(x, [0] * (SIZE - 2) + [RANK, 5 - RANK])[0],
        "reducescatter": hvd.reducescatter,
        "reducescatter sum": lambda x: hvd.reducescatter(x, op=hvd.Sum),
    }
    for name, call in calls.items():
        x = draw(5, 3).requires_grad_()
        same[name] = y = call(x)
        (y * draw(*y.shape)).sum().backward()
        same[f"{name} gradient"] = x.grad
    last = hvd.add_process_set([SIZE - 1])
    if last.included():
        same["process set"] = hvd.allreduce(draw(3), process_set=last)
    for step in range(RANK + 1):
        same[f"before join {step}"] = hvd.allreduce(draw(3), name=f"uneven {step}")
    hvd.join()


def train(name, model, shape, make_optimizer, steps, passes=1, **options):
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(draw(*weight.shape) / (3 * weight[0].numel() + 10) ** 0.5)
    optimizer = hvd.DistributedOptimizer(
        make_optimizer(model.parameters()),
        model.named_parameters(),
        backward_passes_per_step=passes,
        **options,
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    batches, times = [draw(*shape) for _ in range(5)], []
    for step in range(steps):
        began = perf_counter()
        optimizer.zero_grad()
        for each in range(passes):
            batch = batches[(step + each) % 5]
            nn.functional.mse_loss(model(batch), batch.flatten(1)[:, :10]).backward()
        optimizer.step()
        times.append(perf_counter() - began)
    same[f"weights of {name}"] = nn.utils.parameters_to_vector(model.parameters())
    return np.mean(times[steps // 5 :])


def perceptron(width, depth):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def convolutions():
    body = [layer for _ in range(4) for layer in (nn.Conv2d(32, 32, 3, padding=1), nn.Tanh())]
    return nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), *body, nn.Flatten(), nn.Linear(32 * 16 * 16, 10))


def sgd(weights):
    return torch.optim.SGD(weights, lr=0.01, momentum=0.9)


def adamw(weights):
    return torch.optim.AdamW(weights, lr=1e-3)


def optimizers():
    train("AdamW", perceptron(16, 2), (8, 16), adamw, 20)
    train("two passes", perceptron(16, 2), (8, 16), sgd, 20, passes=2, op=hvd.Sum)
    train("predivided", perceptron(16, 2), (8, 16), sgd, 20, gradient_predivide_factor=4.0)
    train("Adasum", perceptron(16, 2), (8, 16), sgd, 20, op=hvd.Adasum)


def repeat(action, times):
    action()
    began = perf_counter()
    for _ in range(times):
        action()
    return (perf_counter() - began) / times


def timings():
    seconds["cnn"] = train("cnn", convolutions(), (32, 3, 32, 32), sgd, 30)
    seconds["deep"] = train("deep", perceptron(64, 40), (64, 64), sgd, 60)
    seconds["wide"] = train("wide", perceptron(1024, 4), (64, 1024), sgd, 30)
    one, many = draw(1), [draw(100) for _ in range(100)]
    seconds["number"] = repeat(lambda: hvd.allreduce(one, name="number"), 200)

    def out_of_order():
        order = range(100)[:: -1 if RANK % 2 else 1]
        for handle in [hvd.allreduce_async_(many[i], name=f"part {i}") for i in order]:
            hvd.synchronize(handle)

    seconds["named"] = repeat(out_of_order, 20)


collectives()
optimizers()
if "timed" in sys.argv:
    timings()
everyone = hvd.allgather_object({name: value.detach().numpy() for name, value in same.items()})
if RANK == 0:
    saved = {
        f"same/{name}, rank {r}": value for r, each in enumerate(everyone) for name, value in each.items()
    }
    np.savez(sys.argv[1], **saved, **{f"seconds/{name}": value for name, value in seconds.items()})
