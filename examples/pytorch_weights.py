"""Bring an LSTM over from PyTorch, fine-tune it on a ragged batch, and send it back."""

import numpy as np
import torch

import minigrad as mg
from minigrad.models import LSTM

theirs = torch.nn.LSTM(3, 8, batch_first=True)
ours = LSTM(3, 8, batch_first=True)
ours.load_torch_state(theirs.state_dict())

x = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
optimizer = mg.optim.Adam(ours.parameters(), lr=0.01)
for _ in range(20):
    _, (h, _) = ours(x, lengths=[5, 3])  # no packing
    optimizer.zero_grad()
    mg.mse_loss(h, np.full(h.shape, 0.5)).backward()
    optimizer.step()

theirs.load_state_dict({key: torch.from_numpy(a) for key, a in ours.torch_state().items()})
difference = np.abs(ours(x)[0].numpy() - theirs(torch.from_numpy(x))[0].detach().numpy()).max()
print(f"after the round trip, the outputs differ by at most {difference:.1e}")
