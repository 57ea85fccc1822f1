"""Tasks and callbacks, on asyncio's loop and uvloop."""

import asyncio
import contextvars
import socket
import sys

import pytest
from opentelemetry import context, trace

from harness import RUN, execute, in_child, needs, python
from probe import expect, ids, run_loop, seen, span, tracer

each_loop = pytest.mark.parametrize("loop", ["asyncio", "uvloop"])


async def request(sleep=asyncio.sleep):
    with span() as outer:
        for delay in (0, 0.001, 0):
            expect(outer)
            with span() as inner:
                await sleep(delay)
                expect(inner)
            await sleep(delay)
        expect(outer)


async def bystander():
    for _ in range(10):
        expect(None)
        await asyncio.sleep(0)


@each_loop
@pytest.mark.parametrize("own_factory", [False, True])
@in_child
def test_interleaved_tasks(loop, own_factory):
    class OwnTask(asyncio.Task):
        pass

    async def main():
        if own_factory:
            asyncio.get_running_loop().set_task_factory(lambda loop, work, **more: OwnTask(work, loop=loop, **more))
        await asyncio.gather(bystander(), *(request() for _ in range(64)))

    tracer()
    run_loop(loop, main)
    expect(None)


@each_loop
@in_child
def test_a_span_around_the_loop_and_a_cancelled_task(loop):
    async def cancelled():
        with span() as own:
            with pytest.raises(asyncio.CancelledError):
                await asyncio.Event().wait()
            expect(own)

    async def main():
        task = asyncio.create_task(cancelled())
        await asyncio.sleep(0)
        expect(outer)
        task.cancel()
        await task

    with span() as outer:
        run_loop(loop, main)
        expect(outer)


@each_loop
@in_child
def test_callbacks_see_the_span_that_scheduled_them(loop):
    async def main():
        loop, found = asyncio.get_running_loop(), asyncio.Queue()
        future = loop.create_future()

        def note(*_):
            found.put_nowait(seen().span)

        with span() as scheduler:
            loop.call_soon(note)
            loop.call_soon_threadsafe(note, 1)
            loop.call_later(0.002, note)
            loop.call_at(loop.time() + 0.002, note)
            future.add_done_callback(note)
            captured = contextvars.copy_context()
        with span():
            loop.call_soon(callback=note, context=captured)
            future.set_result(None)
            assert [await found.get() for _ in range(6)] == [ids(scheduler)] * 6

    run_loop(loop, main)


@each_loop
@in_child
def test_a_failing_callback_is_reported_by_its_name(loop):
    def broken_callback():
        raise KeyError

    async def main():
        loop, reports = asyncio.get_running_loop(), []
        loop.set_exception_handler(lambda _, report: reports.append(report))
        with span() as own:
            loop.call_soon(broken_callback)
            await asyncio.sleep(0)
            expect(own)
        (report,) = reports
        assert "broken_callback" in report["message"] and isinstance(report["exception"], KeyError)

    run_loop(loop, main)


@each_loop
@in_child
def test_a_protocol_never_sees_a_span_of_another(loop):
    found = []

    class Careless(asyncio.Protocol):
        def data_received(self, _):
            found.append(seen().span)
            context.attach(trace.set_span_in_context(tracer().start_span("never detached")))

    async def main():
        connectors, pairs = [], [socket.socketpair() for _ in range(4)]
        for ours, _ in pairs:
            with span() as connector:
                await asyncio.get_running_loop().create_connection(Careless, sock=ours)
            connectors.append(ids(connector))
        with span():
            for _, theirs in pairs:
                theirs.send(b"x")
            while len(found) < len(pairs):
                await asyncio.sleep(0.001)
        assert set(found) == (set(connectors) if loop == "asyncio" else {None})

    with span():
        run_loop(loop, main)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came in Python 3.12")
@pytest.mark.parametrize(("loop", "factory"), [("asyncio", True), ("asyncio", False), ("uvloop", False)])
@in_child
def test_eager_tasks(loop, factory):
    async def expects(wanted):
        expect(wanted)

    async def main():
        loop = asyncio.get_running_loop()
        if factory:
            loop.set_task_factory(asyncio.eager_task_factory)

        def start(work, **more):
            return (
                loop.create_task(work, **more) if factory else asyncio.Task(work, loop=loop, eager_start=True, **more)
            )

        with span() as captured:
            other = contextvars.copy_context()
        with span() as creator:
            tasks = [start(expects(creator)), start(expects(captured), context=other)]
            assert all(task.done() for task in tasks)
            tasks += [start(request()), start(request())]
            expect(creator)
            await asyncio.gather(*tasks)

    run_loop(loop, main)
    with pytest.raises(TypeError, match="immutable"):
        asyncio.Task.anything = 1


@each_loop
@in_child
def test_only_to_thread_carries_the_span_to_a_pool(loop):
    async def hand_over():
        with span() as own:
            await asyncio.to_thread(expect, own)
            await asyncio.get_running_loop().run_in_executor(None, expect, None)

    async def main():
        await asyncio.gather(*(hand_over() for _ in range(64)))

    run_loop(loop, main)


@pytest.mark.parametrize("backend", ["asyncio", pytest.param("trio", marks=needs("trio"))])
@needs("anyio")
@in_child
def test_anyio_tasks_and_worker_threads(backend):
    import anyio

    async def hand_over():
        await request(anyio.sleep)
        with span() as own:
            await anyio.to_thread.run_sync(expect, own)

    async def main():
        async with anyio.create_task_group() as group:
            for _ in range(16):
                group.start_soon(hand_over)

    anyio.run(main, backend=backend)


@each_loop
def test_opentelemetry_first_imported_inside_a_task(loop):
    code = f"""
        import asyncio, probe
        async def first():
            with probe.span() as own:
                await asyncio.sleep(0)
                probe.expect(own)
        async def bystander():
            probe.expect(None)
        async def main():
            await asyncio.gather(first(), bystander())
        probe.run_loop("{loop}", main)
        probe.expect(None)
        with probe.span() as later:
            probe.expect(later)
    """
    assert execute(*RUN, *python(code)).stderr == ""
