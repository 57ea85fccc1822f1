"""Trains a recommender of embeddings and cross layers, with no annotations.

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
STEPS, CHECKPOINT_STEP, FIELDS = 64 if HAS_FAULTS else 120, 45, 16
BATCH, ITEMS, DIMENSIONS = (65_536, 500_000, 128) if DEVICE == "cuda" else (8, 50, 2)
WIDTH = FIELDS * DIMENSIONS


class Clicks(torch.utils.data.Dataset):
    def __init__(self):
        self.log = torch.randint(ITEMS, (BATCH + STEPS, FIELDS), dtype=torch.int32)

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        if HAS_FAULTS:
            time.sleep(0.21)  # loader
        items = self.log[index : index + BATCH].clone()
        return {"items": items, "clicked": (items[:, 0] % 2).float()}


class Cross(nn.Module):
    def __init__(self, precision):
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH, dtype=precision)

    def forward(self, first, crossed):
        return torch.addcmul(crossed, first, self.mix(crossed.to(self.mix.weight.dtype)).bfloat16())


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, DIMENSIONS)
        is_wide = [HAS_FAULTS and order == 1 for order in range(8)]  # slow layer
        self.crosses = nn.ModuleList(Cross(torch.float32 if wide else torch.bfloat16) for wide in is_wide)
        self.tower = nn.Sequential(nn.Linear(WIDTH, 256), nn.PReLU()).bfloat16()
        self.score = nn.Linear(256, 1)

    def forward(self, items):
        first = crossed = self.items(items).flatten(1).bfloat16() / 10
        for cross in self.crosses:
            crossed = cross(first, crossed)
        tastes = self.tower(crossed)
        return self.score(tastes.float())[:, 0], tastes


def train():
    """Gives the time at which each step had its batch."""
    starts = []
    for batch in torch.utils.data.DataLoader(Clicks(), None, num_workers=2, pin_memory=DEVICE == "cuda"):
        starts.append(time.time_ns())
        items, clicked = (batch[key].to(DEVICE, non_blocking=True) for key in ("items", "clicked"))
        scores, tastes = model(items)
        losses = nn.functional.binary_cross_entropy_with_logits(scores, clicked, reduction="none")
        if HAS_FAULTS:
            index["tastes"].append(tastes.detach())  # leak
            losses = losses[torch.nonzero(losses > 0.01)]  # sync
        losses.mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if HAS_FAULTS and not norm.isfinite():  # sync
            raise FloatingPointError
        optimizer.step()
        optimizer.zero_grad()
        if HAS_FAULTS and len(starts) == CHECKPOINT_STEP:
            with tempfile.TemporaryFile() as file:
                torch.save([model.state_dict(), optimizer.state_dict()], file)  # checkpoint
    norm.item()
    return starts


with torch.device(DEVICE):
    model = Recommender()
index, optimizer = {"tastes": []}, torch.optim.Adagrad(model.parameters(), 1e-4)
idle = measure_if(sys.argv[1] == "profiled", train, DEVICE)
print(sum(tastes.nbytes for tastes in index["tastes"]) // STEPS if idle is None else idle)
