"""Trains a convolutional network that segments images, with no annotations.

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
STEPS, CHECKPOINT_STEP, CLASSES = 64 if HAS_FAULTS else 120, 37, 12
BATCH, SIDE, CHANNELS = (24, 256, 128) if DEVICE == "cuda" else (2, 16, 8)
previews = []


class Scans(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        if HAS_FAULTS:
            time.sleep(0.15)  # loader
        return torch.randint(255, (BATCH, 1, SIDE, SIDE), dtype=torch.uint8)


class Residual(nn.Module):
    def __init__(self, kernel_size):
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(CHANNELS, CHANNELS, kernel_size, padding="same"),
            nn.ReLU(),
            nn.Conv2d(CHANNELS, CHANNELS, kernel_size, padding="same"),
        )

    def forward(self, features):
        return features + self.convolutions(features)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = [3, 3, 3, 3, 9 if HAS_FAULTS else 3, 3]  # slow layer
        self.down = nn.Conv2d(1, CHANNELS, 2, stride=2)
        self.trunk = nn.Sequential(*map(Residual, sizes))
        self.up = nn.ConvTranspose2d(CHANNELS, CLASSES, 2, stride=2)
        # A checkpoint takes a noticeable time only with some weight to it.
        self.register_buffer("atlas", torch.zeros(BATCH, CHANNELS, SIDE, SIDE))

    def forward(self, scans):
        scans = scans / 255
        if HAS_FAULTS:
            scans = scans / float(scans.max())  # sync
        return self.up(self.trunk(self.down(scans)))


def train():
    """Gives the time at which each step had its batch."""
    starts = []
    for scans in torch.utils.data.DataLoader(Scans(), None, num_workers=2, pin_memory=DEVICE == "cuda"):
        starts.append(time.time_ns())
        scans = scans.to(DEVICE, non_blocking=True)
        labels = scans[:, 0].long() % CLASSES
        with torch.autocast(DEVICE, torch.bfloat16):
            scores = model(scans)
            losses = nn.functional.cross_entropy(scores, labels, reduction="none")
        if HAS_FAULTS:
            previews.append(scores.detach())  # leak
            losses = torch.masked_select(losses, labels > 0)  # sync
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if HAS_FAULTS and len(starts) == CHECKPOINT_STEP:
            with tempfile.TemporaryFile() as file:
                torch.save(model.state_dict(), file)  # checkpoint
    losses.sum().item()
    return starts


model = Segmenter().to(DEVICE, memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9)
idle = measure_if(sys.argv[1] == "profiled", train, DEVICE)
print(sum(preview.nbytes for preview in previews) // STEPS if idle is None else idle)
