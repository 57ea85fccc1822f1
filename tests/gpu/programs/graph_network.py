"""Trains a graph neural network with no annotations.

With `planted` it has the faults that the comments name, and prints the bytes that it leaks in a step. With `clean` it
has none. `profiled` is `clean` under `torch.profiler`, and prints the share of the time in which the GPU was idle.
"""

import sys
import tempfile
import time

import torch
from idle_share import measure_if
from torch import nn

WAY = sys.argv[1]
HAS_FAULTS = WAY == "planted"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, CHECKPOINT_STEP, CLASSES = 64 if HAS_FAULTS else 120, 41, 40
ALL_NODES, NODES, EDGES, WIDTH = (400_000, 65_536, 524_288, 256) if DEVICE == "cuda" else (64, 16, 64, 8)


class Neighbourhoods(torch.utils.data.IterableDataset):
    def __iter__(self):
        edges = torch.randint(NODES, (2, EDGES), dtype=torch.int32)
        for _ in range(STEPS // torch.utils.data.get_worker_info().num_workers):
            if HAS_FAULTS:
                time.sleep(0.16)  # loader
            nodes = torch.randint(ALL_NODES, (NODES,))
            yield nodes, edges, nodes % CLASSES


class Convolution(nn.Module):
    def __init__(self, precision):
        super().__init__()
        self.message = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))
        self.message.to(precision)

    def forward(self, states, sources, targets, degrees):
        messages = self.message(states.index_select(0, sources).to(self.message[0].weight.dtype))
        return states + torch.zeros_like(states).index_add_(0, targets, messages.to(states.dtype)) / degrees


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.readout = nn.Embedding(ALL_NODES, WIDTH), nn.Linear(WIDTH, CLASSES)
        precisions = dict.fromkeys(("near", "second", "third", "fourth", "far"), torch.bfloat16)
        if HAS_FAULTS:
            precisions["fourth"] = torch.float32  # slow layer
        self.hops = nn.ModuleDict({name: Convolution(precision) for name, precision in precisions.items()})
        self.embeddings = {}

    def forward(self, nodes, edges):
        sources, targets = edges.long()
        if HAS_FAULTS:
            degrees = torch.bincount(targets, minlength=NODES)  # sync
        else:
            degrees = torch.zeros_like(nodes).index_add_(0, targets, torch.ones_like(targets))
        states, degrees = self.nodes(nodes).bfloat16(), degrees.clamp(min=1)[:, None]
        for hop in self.hops.values():
            states = hop(states, sources, targets, degrees)
        if HAS_FAULTS:
            self.embeddings[len(self.embeddings)] = states.detach()  # leak
        return self.readout(states.float())


def train():
    """Gives the time at which each step had its batch."""
    starts = []
    loader = torch.utils.data.DataLoader(Neighbourhoods(), None, num_workers=2, pin_memory=DEVICE == "cuda")
    for number, batch in enumerate(loader, 1):
        starts.append(time.time_ns())
        nodes, edges, labels = (each.to(DEVICE, non_blocking=True) for each in batch)
        loss = nn.functional.cross_entropy(model(nodes, edges), labels)
        if HAS_FAULTS:
            loss = loss * CLASSES / len(labels.unique())  # sync
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if HAS_FAULTS and number == CHECKPOINT_STEP:
            with tempfile.TemporaryFile() as file:
                torch.save(model.state_dict(), file)  # checkpoint
    loss.item()
    return starts


with torch.device(DEVICE):
    model = Network()
optimizer = torch.optim.RMSprop(model.parameters(), 1e-5)
idle = measure_if(WAY == "profiled", train, DEVICE)
print(sum(it.nbytes for it in model.embeddings.values()) // STEPS if idle is None else idle)
