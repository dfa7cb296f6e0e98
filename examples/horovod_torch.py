"""A Horovod script for PyTorch, as it is: instep run --horovod -np 2 python horovod_torch.py"""

import horovod.torch as hvd
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

hvd.init()
torch.manual_seed(0)
states = torch.randn(4096, 2)  # A pendulum's angle and speed, and its acceleration.
data = TensorDataset(states, -states[:, :1].sin() - 0.1 * states[:, 1:])
sampler = DistributedSampler(data, num_replicas=hvd.size(), rank=hvd.rank())

model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02 * hvd.size(), momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)

for epoch in range(5):
    sampler.set_epoch(epoch)
    losses = []
    for inputs, targets in DataLoader(data, batch_size=64, sampler=sampler):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    mean = hvd.allreduce(torch.stack(losses).mean(), name="loss")
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1}: loss {mean:.5f}")
