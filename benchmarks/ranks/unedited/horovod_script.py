import horovod.torch as hvd
import torch
from torch.utils.data import DataLoader, DistributedSampler

hvd.init()
rows, model = torch.randn(96, 8), torch.nn.Linear(8, 8)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01), model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
for _ in range(2):
    for batch in DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows, hvd.size(), hvd.rank())):
        loss = (model(batch) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    hvd.allreduce(loss.detach(), name="loss")
hvd.barrier()
