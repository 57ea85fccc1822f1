"""Trains GPT-2 for a few steps, generates text, then replays a CUDA graph. NVTX ranges mark the phases.

    cupti-otel run --start range:warm-up:1 -- python examples/gpt2.py

The weights are random, so nothing is downloaded. `cupti-otel demo` replays a recording of this program.
"""

import torch
from torch.cuda import nvtx
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
config = GPT2Config(n_layer=6)
with torch.device("cuda"):
    model = GPT2LMHeadModel(config).bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def tokens(sequences: int, length: int) -> torch.Tensor:
    return torch.randint(config.vocab_size, (sequences, length)).cuda()


@nvtx.range("train step")
def train_step() -> float:
    with nvtx.range("load batch"):
        batch = tokens(16, 1024)
    with nvtx.range("forward"):
        loss = model.train()(batch, labels=batch).loss
    with nvtx.range("backward"):
        loss.backward()
    with nvtx.range("optimizer"):
        optimizer.step()
        optimizer.zero_grad()
    return float(loss.item())


@nvtx.range("generate")
def generate() -> torch.Tensor:
    prompt = tokens(1, 32)
    mask, pad = torch.ones_like(prompt), config.eos_token_id
    return model.eval().generate(prompt, attention_mask=mask, max_new_tokens=5, do_sample=False, pad_token_id=pad).cpu()


@torch.no_grad()
def run_blocks(hidden: torch.Tensor) -> torch.Tensor:
    for block in model.eval().transformer.h:
        hidden = hidden + block.mlp(block.ln_2(hidden))
    return hidden


with nvtx.range("warm-up"):
    train_step()
    generate()
    hidden = torch.randn(8, 128, config.n_embd, device="cuda", dtype=torch.bfloat16)
    run_blocks(hidden)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run_blocks(hidden)
    train_step()

for _ in range(12):
    loss = train_step()
for _ in range(6):
    generate()
for _ in range(4):
    with nvtx.range("replay graph"):
        for _ in range(5):
            graph.replay()
        output.cpu()
print(f"loss {loss:.2f}")
