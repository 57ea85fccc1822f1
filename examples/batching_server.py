"""A server that batches requests continuously, and still shows each one's share of the GPU.

    cupti-otel run --endpoint http://localhost:4318 -- python examples/batching_server.py

It needs torch and opentelemetry-sdk. With opentelemetry-exporter-otlp-proto-http it also sends its requests' own spans.
"""

from __future__ import annotations

import asyncio
import os
import random
from dataclasses import dataclass, field

import torch
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import cupti_otel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, WIDTH = 4096, 512
REQUESTS, LARGEST_BATCH = 48, 16

tracer = trace.get_tracer("batching_server")


@dataclass
class Request:
    span: trace.Span
    # Tokens that the model has yet to read: the prompt at first, then its own last answer.
    unread: list[int]
    wanted: int
    answer: list[int] = field(default_factory=list)
    state: torch.Tensor | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.EmbeddingBag(VOCABULARY, WIDTH)
        self.cell = torch.nn.GRUCell(WIDTH, WIDTH)
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)

    @torch.inference_mode()
    def advance(self, batch: list[Request]) -> None:
        """Gives every request one more token."""
        tokens = torch.tensor([token for request in batch for token in request.unread], device=DEVICE)
        starts = torch.tensor([0, *(len(request.unread) for request in batch[:-1])]).cumsum(0).to(DEVICE)
        blank = torch.zeros(WIDTH, device=DEVICE)
        states = torch.stack([blank if request.state is None else request.state for request in batch])
        states = self.cell(self.embed(tokens, starts), states)
        for request, state, token in zip(batch, states, self.head(states).argmax(1).tolist()):
            request.state, request.unread = state, [token]
            request.answer.append(token)


async def run_batches(model: Model, waiting: asyncio.Queue[Request]) -> None:
    batch: list[Request] = []
    while True:
        while not batch or (len(batch) < LARGEST_BATCH and not waiting.empty()):
            batch.append(await waiting.get())

        # No request's span is current here, so the step says whom the work is for, and how much of it.
        with cupti_otel.step("advance", [each.span for each in batch], [len(each.unread) for each in batch]):
            await asyncio.to_thread(model.advance, batch)

        for request in batch:
            if len(request.answer) == request.wanted:
                cupti_otel.request_finished(request.span)
                request.done.set()
        batch = [request for request in batch if not request.done.is_set()]


async def client(waiting: asyncio.Queue[Request], dice: random.Random) -> int:
    await asyncio.sleep(dice.uniform(0, 0.25))
    prompt = dice.choices(range(VOCABULARY), k=dice.randint(4, 64))
    with tracer.start_as_current_span("POST /generate", kind=trace.SpanKind.SERVER) as span:
        request = Request(span, prompt, wanted=dice.randint(8, 96))
        waiting.put_nowait(request)
        await request.done.wait()
        span.set_attribute("gen_ai.usage.output_tokens", len(request.answer))
    return len(request.answer)


async def serve(model: Model) -> None:
    waiting: asyncio.Queue[Request] = asyncio.Queue()
    batches = asyncio.create_task(run_batches(model, waiting))
    clients = asyncio.gather(*(client(waiting, random.Random(seed)) for seed in range(REQUESTS)))
    # The loop ends only if it fails, and then its error is raised here.
    tokens = await next(asyncio.as_completed([clients, batches]))
    batches.cancel()
    print(f"served {REQUESTS} requests, {sum(tokens)} tokens, on {DEVICE}")


def export_own_spans(provider: TracerProvider) -> None:
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    except ImportError:
        return
    # `cupti-otel run --endpoint` is for the GPU's spans alone, and these should join them.
    endpoint = os.environ.get("CUPTI_OTEL_ENDPOINT")
    exporter = OTLPSpanExporter(endpoint and f"{endpoint.rstrip('/')}/v1/traces", timeout=2)
    provider.add_span_processor(BatchSpanProcessor(exporter))


def main() -> None:
    provider = TracerProvider(resource=Resource.create({"service.name": "batching_server"}))
    export_own_spans(provider)
    trace.set_tracer_provider(provider)
    model = Model().to(DEVICE)
    # The first call loads kernels, which is no request's cost.
    model.advance([Request(trace.INVALID_SPAN, [0], wanted=1)])
    asyncio.run(serve(model))


if __name__ == "__main__":
    main()
