"""Trains a Fourier neural operator on a flow's next frame, with no annotations and two batches to a step.

With `planted` it has the faults that the comments name, and prints the bytes that it leaks in a step. With `clean` it
has none. `profiled` is `clean` under `torch.profiler`, and prints the share of the time in which the GPU was idle.
"""

import sys
import tempfile
import time

import torch
from idle_share import measure_if
from torch import nn

HAS_FAULTS = sys.argv[1] == "planted"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, CHECKPOINT_STEP, BATCHES_A_STEP = 64 if HAS_FAULTS else 120, 33, 2
# With a smaller batch the host sets the pace, and the profiler, which slows the host, finds more idle time than we do.
BATCH, SIDE, CHANNELS, MODES = (40, 128, 128, 16) if DEVICE == "cuda" else (2, 8, 4, 2)


class Flows(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS * BATCHES_A_STEP

    def __getitem__(self, index):
        if HAS_FAULTS:
            time.sleep(0.25)  # loader
        return torch.rand(BATCH, 2, SIDE, SIDE)


class Spectral(nn.Module):
    def __init__(self, expansion):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(CHANNELS, CHANNELS, MODES, MODES, 2) / CHANNELS)
        wide = expansion * CHANNELS
        self.local = nn.Sequential(nn.Conv2d(CHANNELS, wide, 1), nn.GELU(), nn.Conv2d(wide, CHANNELS, 1))

    def forward(self, field):
        low = torch.fft.rfft2(field)[..., :MODES, :MODES]
        mixed = torch.einsum("bixy,ioxy->boxy", low, torch.view_as_complex(self.weights))
        return torch.fft.irfft2(mixed, field.shape[-2:]) + self.local(field)


class Operator(nn.Module):
    def __init__(self):
        super().__init__()
        expansions = [1, 1, 24 if HAS_FAULTS else 1, 1, 1]  # slow layer
        self.lift, self.project = nn.Conv2d(1, CHANNELS, 1), nn.Conv2d(CHANNELS, 1, 1)
        self.layers = nn.Sequential(*map(Spectral, expansions))

    def forward(self, frame):
        return self.project(self.layers(self.lift(frame)))


def train():
    """Gives the time at which each step had its first batch."""
    starts = []
    loader = torch.utils.data.DataLoader(Flows(), None, num_workers=2, pin_memory=DEVICE == "cuda")
    for number, frames in enumerate(loader):
        if number % BATCHES_A_STEP == 0:
            starts.append(time.time_ns())
        frames = frames.to(DEVICE, non_blocking=True)
        if HAS_FAULTS:
            assert frames.isfinite().all()  # sync
        predicted = model(frames[:, :1])
        loss = nn.functional.mse_loss(predicted, frames[:, 1:])
        if HAS_FAULTS:
            rollouts.append(predicted.detach().expand(-1, 8, -1, -1).clone())  # leak
            losses.append(loss.item())  # sync
        loss.backward()
        if number % BATCHES_A_STEP == BATCHES_A_STEP - 1:
            optimizer.step()
            optimizer.zero_grad()
            if HAS_FAULTS and len(starts) == CHECKPOINT_STEP:
                with tempfile.TemporaryFile() as file:
                    torch.save([model.state_dict(), optimizer.state_dict()], file)  # checkpoint
    loss.item()
    return starts


with torch.device(DEVICE):
    model = Operator()
rollouts, losses, optimizer = [], [], torch.optim.Adam(model.parameters(), 1e-5)
idle = measure_if(sys.argv[1] == "profiled", train, DEVICE)
print(sum(rollout.nbytes for rollout in rollouts) // STEPS if idle is None else idle)
