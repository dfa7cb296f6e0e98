"""A Horovod script that outlives a rank. Kill one while it runs, and the others finish.

instep run --horovod -np 3 --min-np 2 python examples/horovod_elastic.py
"""

import horovod.torch as hvd
import torch
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, BATCH, RATE = 5, 16, 0.005

hvd.init()
torch.manual_seed(0)
inputs = torch.randn(2048, 8)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True).tanh())
sampler = hvd.elastic.ElasticSampler(data)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), RATE * hvd.size(), momentum=0.9))


def rescale_rate():
    for group in optimizer.param_groups:
        group["lr"] = RATE * hvd.size()


def report(epoch):
    if hvd.rank() == 0:
        loss = torch.nn.functional.mse_loss(model(inputs), data.tensors[1])
        print(f"epoch {epoch}, {hvd.size()} ranks: loss {loss:.4f}")


@hvd.elastic.run
def train(state):
    while state.epoch < EPOCHS:
        report(state.epoch)
        for number, (x, y) in enumerate(DataLoader(data, BATCH, sampler=sampler)):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            sampler.record_batch(number, len(x))
            if number % 10 == 0:
                state.commit()
        state.epoch += 1
        sampler.set_epoch(state.epoch)
        state.commit()


state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0)
state.register_reset_callbacks([rescale_rate])
train(state)
