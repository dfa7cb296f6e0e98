import torch


class Mixer(torch.nn.Module):
    def __init__(self, lookback, horizon, hidden=128):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(lookback, hidden), torch.nn.GELU(), torch.nn.Linear(hidden, horizon)
        )

    def forward(self, windows):
        return self.layers(windows.transpose(1, 2)).transpose(1, 2)
