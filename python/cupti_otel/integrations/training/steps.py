"""Decides where a loop's steps and phases begin, from the few things that every loop does.

A step starts when the loop asks its loader for a batch, or with the forward pass if it has no `DataLoader`. It lasts
until the next one starts, so logging and checkpoints after the update belong to it. It is over, and the next may start,
once:

- an optimizer has stepped, and the loop asks for a batch. So micro-batches that accumulate gradients share a step;
- every optimizer has stepped, and a forward pass starts. So a GAN's two updates share a step;
- it has evaluated a batch, and the loop asks for another;
- it has gradients that await an update, and the loop turns to evaluating a dataset that it does not train on.

A forward pass with no batch from a loader starts a step only on a thread that has an optimizer. So a server has none.
"""

from __future__ import annotations

import weakref
from _thread import _local, get_ident
from collections import deque
from collections.abc import Hashable, Iterable
from enum import IntEnum
from typing import Any

from ... import _abi
from . import layers, memory
from .switch import SWITCH

TRAIN, EVAL = b"train step", b"eval step"

# A step that fetches this many batches with no forward pass is a loop over the data for some other purpose.
MAX_UNUSED_BATCHES = 256
# A step that runs the model this often with no backward pass is an evaluation that leaves gradients on.
MAX_FORWARD_PASSES = 64
# A step ends after this many backward passes, even if we never see its optimizer.
MAX_BACKWARD_PASSES = 4096
# DeepSpeed steps one optimizer for each group of weights. More repeats than this are steps whose passes we do not see.
MAX_REPEATED_UPDATES = 64
# We stop waiting for the next step's forward pass after this many other calls of modules, which the hook slows.
MAX_IGNORED_CALLS = 500
# We remember this many of the datasets that a loop trains on.
MAX_DATASETS = 64


class Phase(IntEnum):
    """The numbers are those of the C ABI."""

    NONE = 0
    DATA = 1
    FORWARD = 2
    BACKWARD = 3
    OPTIMIZER = 4
    CHECKPOINT = 5


class Batches:
    """What we know of one pass over a loader."""

    def __init__(self, dataset: int) -> None:
        # This is the id of the loader's dataset.
        self.dataset = dataset
        # This is false once the program has dropped the iterator.
        self.is_open = True
        # A loop that reads ahead, as Accelerate's does, still has a batch to work on when the loader runs out.
        self.reads_ahead = False
        # How many passes the thread had made when it last fetched from here.
        self.passes: int | None = None


class Step:
    def __init__(self) -> None:
        # A step that never gets a name leaves nothing in the trace.
        self.name: bytes | None = None
        self.unused_batches = 0
        # These are the ids of the datasets that have gone through a model since the last backward pass.
        self.datasets: set[int] = set()
        self.backward_passes = 0
        # These are counted since the last backward pass.
        self.forward_passes = 0
        # The model ran in training mode with gradients.
        self.may_train = False
        # The last batch went through the model as in an evaluation, and no backward pass has followed.
        self.evaluates = False
        # These are the ids of the optimizers that have stepped.
        self.updated: set[int] = set()
        self.repeated_updates = 0
        # These are the allocator's figures after the update.
        self.reading: memory.Reading | None = None


class Steps:
    """The loop of one thread. Only that thread calls these methods."""

    def __init__(self, api: _abi.Api) -> None:
        self._api = api
        self.thread = get_ident()
        self._step: Step | None = None
        self._ended = {TRAIN: 0, EVAL: 0}
        self.phase = Phase.NONE
        self.optimizers: dict[int, weakref.ref[Any]] = {}
        # These optimizers sat out while another stepped twice, so a step does not wait for them.
        self._idle_optimizers: set[int] = set()
        # Until a model is seen to use a loader's batches, the loader may be feeding something else, such as JAX.
        self._loader_feeds_model = False
        # The batch that the next forward pass will use came from here.
        self._batch: Batches | None = None
        # These are the ids of the latest datasets whose batches have led to a backward pass.
        self._trained_on: deque[int] = deque(maxlen=MAX_DATASETS)
        # This counts forward and backward passes alike.
        self._passes = 0
        # Fetches, backward passes, checkpoints and captures that are open. What happens inside one belongs to it.
        self._depth = 0
        self._phase_to_resume = Phase.NONE
        self._open_updates = 0
        self.waits_for_forward = False
        self._ignored_calls = 0
        self._lead = _Lead()
        self.recording: layers.Recording | None = None
        self._layers_cost = layers.FIRST_COST_NS

    @property
    def has_batch(self) -> bool:
        return self._batch is not None and self._batch.is_open

    @property
    def is_busy(self) -> bool:
        return self._depth > 0

    @property
    def is_updating(self) -> bool:
        return self._open_updates > 0

    @property
    def backward_passes(self) -> int:
        return self._step.backward_passes if self._step else 0

    def add_optimizer(self, optimizer: object) -> None:
        key, optimizers, idle = id(optimizer), self.optimizers, self._idle_optimizers
        if key in optimizers:
            return

        def forget(_: object) -> None:
            optimizers.pop(key, None)
            idle.discard(key)

        optimizers[key] = weakref.ref(optimizer, forget)
        self._loader_feeds_model = True
        if not self._depth:
            # The program was still setting up when it opened its loader.
            if self._step and not self._step.name:
                self.end()
            self._set_phase(self.phase)

    def begin_fetch(self) -> None:
        if not self._open():
            return
        self._lead.forget_this_gap()
        if step := self._step:
            if step.unused_batches >= MAX_UNUSED_BATCHES:
                self._loader_feeds_model = False
                self.end()
            elif step.forward_passes >= MAX_FORWARD_PASSES and not step.backward_passes:
                self._name(EVAL)
                self.end()
            elif step.updated or step.evaluates:
                self.end()
        if self._loader_feeds_model:
            self._start()
        self._set_phase(Phase.DATA if self._step else Phase.NONE)

    def fetched(self, batches: Batches) -> None:
        if self._depth == 1:
            batches.reads_ahead |= batches.passes == self._passes
            batches.passes = self._passes
            self._batch = batches
            if self._step:
                self._step.unused_batches += 1

    def ran_out(self, batches: Batches) -> None:
        if self._depth != 1:
            return
        if batches.reads_ahead:
            self._batch = batches
        elif self._step and not self._step.name and not self._step.unused_batches:
            self.end()

    def end_fetch(self) -> None:
        if self._close():
            self._rest()

    def left_loop(self) -> None:
        """The program has dropped a loader's iterator, so no fetch will come to end the last step."""
        if self._depth or self._open_updates:
            return
        step = self._step
        if step and (self._is_complete(step) or step.evaluates):
            self.end()
        if not self._step:
            self._rest()

    def forward(self, model: Hashable, *, may_train: bool) -> None:
        """A model is called. `may_train` says that it is in training mode and that gradients are on."""
        if self._step and self._is_complete(self._step):
            self.end()
        batch, step = self._batch if self.has_batch else None, self._step
        if batch and step and step.backward_passes and not may_train and batch.dataset not in self._trained_on:
            self.end()
        is_fed, step = batch is not None, self._step
        if not (step and step.name):
            if (may_train and self.optimizers) or (not is_fed and self._lead.is_due(model)):
                name = TRAIN
            elif is_fed:
                name = EVAL
            else:
                self.end()
                self.ignore_call()
                return
            step = self._name(name)
            if self._api.record_layers(self._layers_cost):
                self.recording = layers.Recording(self._api)
        if batch:
            self._loader_feeds_model = True
            step.datasets.add(batch.dataset)
            step.evaluates = not (may_train and self.optimizers)
        self._batch = None
        self._passes += 1
        step.forward_passes += 1
        step.unused_batches = 0
        step.may_train |= may_train
        self._set_phase(Phase.FORWARD)

    def ignore_call(self) -> None:
        """A module is called, but not as the start of a forward pass."""
        self._ignored_calls += 1
        if self._ignored_calls >= MAX_IGNORED_CALLS:
            self.waits_for_forward = False
            self._tell_switch()

    def expect_forward(self) -> None:
        """A module is put in training mode, so an evaluation that was too long to wait through is over."""
        if self._ignored_calls >= MAX_IGNORED_CALLS:
            self._set_phase(self.phase)

    def begin_backward(self, *, accumulates: bool) -> None:
        """`accumulates` is false for `torch.autograd.grad`, which a model may call as a part of its forward pass."""
        if not self._open():
            return
        step = self._step
        self._phase_to_resume = Phase.NONE if accumulates else self.phase
        if accumulates and (self.optimizers or (step and step.may_train)):
            if step and (self._is_complete(step) or step.backward_passes >= MAX_BACKWARD_PASSES):
                self.end()
            step = self._name(TRAIN)
            self._passes += 1
            step.backward_passes += 1
            self._trained_on.extend(step.datasets.difference(self._trained_on))
            step.datasets.clear()
            step.forward_passes = step.unused_batches = 0
            # A loop that updates its weights by hand has no optimizer to wait for.
            step.evaluates = step.evaluates and not self.optimizers
        if step and step.name:
            self._set_phase(Phase.BACKWARD)

    def end_backward(self, updated: Iterable[int] = ()) -> None:
        """`updated` has the optimizers that stepped inside the pass, from hooks on their gradients."""
        if self._close():
            if self._step:
                self._step.updated.update(updated)
            if self.phase is Phase.BACKWARD:
                self._resume()

    def begin_update(self, optimizer: int, *, has_closure: bool = False) -> None:
        """With a closure, which is how Lightning calls it, the optimizer first runs the forward and backward passes."""
        if self._depth:
            return
        step = self._step
        if step and optimizer in step.updated and not self._open_updates:
            step.repeated_updates += 1
            if not self._is_complete(step):
                self._idle_optimizers.update(self.optimizers.keys() - step.updated)
            elif has_closure or not step.backward_passes or step.repeated_updates > MAX_REPEATED_UPDATES:
                self.end()
        self._open_updates += 1
        if has_closure and (self.has_batch or not self.backward_passes):
            self._set_phase(Phase.NONE)
        else:
            self._name(TRAIN)
            self._set_phase(Phase.OPTIMIZER)

    def end_update(self, updated: Iterable[int]) -> None:
        if not self._depth:
            self._open_updates = max(self._open_updates - 1, 0)
            self.note_update(updated)
            if (step := self._step) and step.reading is None and self._is_complete(step):
                step.reading = memory.after_update()
            self._rest()

    def note_update(self, updated: Iterable[int]) -> None:
        for optimizer in updated:
            self._name(TRAIN).updated.add(optimizer)
            self._idle_optimizers.discard(optimizer)

    def replay_update(self, updated: Iterable[int]) -> None:
        """A CUDA graph that has optimizers' steps in it is launched. It is one launch, so it has no phases."""
        if not self._depth:
            if self._step and not self._step.updated.isdisjoint(updated):
                self.end()
            self._batch = None
            self._passes += 1
            self.note_update(updated)
            self._rest()

    def begin_checkpoint(self) -> None:
        if self._open():
            self._phase_to_resume = self.phase
            if self._step or self.optimizers:
                self._set_phase(Phase.CHECKPOINT)

    def end_checkpoint(self) -> None:
        if self._close() and self.phase is Phase.CHECKPOINT:
            self._resume()

    def begin_capture(self) -> None:
        """What is captured does not run, so no step or phase begins until the capture ends."""
        self._open()

    def end_capture(self) -> None:
        self._close()

    def stop_layers(self) -> None:
        if self.recording:
            self._layers_cost = self.recording.finish() or self._layers_cost
            self.recording = None
            self._tell_switch()

    def end(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self.stop_layers()
        if step.name:
            self._ended[step.name] += 1
            memory.end_step(self._api, step.reading)
        self._api.end_training_step()
        self.phase, self._open_updates = Phase.NONE, 0
        if step.name:
            self._batch = None
        self._rest()

    def abandon(self) -> None:
        """Whatever is open may never be closed, so the loop starts afresh."""
        self._depth = self._open_updates = 0
        self.end()
        self._rest()

    def _is_complete(self, step: Step) -> bool:
        return bool(step.updated) and self.optimizers.keys() <= step.updated | self._idle_optimizers

    def _start(self) -> Step:
        if self._step is None:
            self._step = Step()
            self._api.start_training_step()
        return self._step

    def _name(self, name: bytes) -> Step:
        step = self._start()
        if step.name != name:
            if step.name is None:
                self._lead.close_gap()
            step.name = name
            self._api.name_training_step(name, len(name), self._ended[name] + 1)
        return step

    def _open(self) -> bool:
        self._depth += 1
        return self._depth == 1

    def _close(self) -> bool:
        was_outermost = self._depth == 1
        self._depth = max(self._depth - 1, 0)
        return was_outermost

    def _resume(self) -> None:
        if self._phase_to_resume is Phase.NONE:
            self._rest()
        else:
            self._set_phase(self._phase_to_resume)

    def _rest(self) -> None:
        self._set_phase(Phase.OPTIMIZER if self._open_updates and self.backward_passes else Phase.NONE)

    def _set_phase(self, phase: Phase) -> None:
        if phase is not self.phase:
            self.phase = phase
            self._api.set_phase(phase)
            if self.recording:
                self.recording.change_phase(is_forward=phase is Phase.FORWARD)
        expects_model = bool(self._step or self.optimizers) or self.has_batch
        self.waits_for_forward = expects_model and not self._depth and phase is not Phase.FORWARD
        self._ignored_calls = 0
        self._tell_switch()

    def _tell_switch(self) -> None:
        SWITCH.want(self.thread, forward=self.waits_for_forward, layers=self.recording is not None)


class _Lead:
    """Learns whether a forward pass with no gradients opens every step of a loop that has no loader.

    A frozen encoder or a teacher does. An evaluation looks the same, but does not come in one gap after another.
    """

    def __init__(self) -> None:
        # The first model that was called in this gap between steps, and in the two before it.
        self._first: Hashable = None
        self._earlier: tuple[Hashable, Hashable] = (None, None)

    def is_due(self, model: Hashable) -> bool:
        if self._first is None:
            self._first = model
        return self._earlier == (model, model)

    def forget_this_gap(self) -> None:
        self._first = None

    def close_gap(self) -> None:
        self._first, self._earlier = None, (self._first, self._earlier[0])


class _Thread(_local):
    steps: Steps | None = None


THREAD = _Thread()


def own() -> Steps | None:
    """Gives the calling thread its `Steps`. Most hooks read `THREAD.steps` instead, since most threads have no loop."""
    if THREAD.steps is None and (api := _abi.api()):
        THREAD.steps = Steps(api)
    return THREAD.steps


def forget_threads() -> None:
    """A forked child, such as a loader's worker, does not go on with its parent's step."""
    THREAD.steps = None
    SWITCH.renew_lock()
    SWITCH.clear()


def recover() -> None:
    """A hook was cut short, as by Ctrl-C. In a notebook, the loop may well be run again."""
    layers.forget_backward_passes()
    if THREAD.steps:
        THREAD.steps.abandon()


def stop() -> None:
    """Cleans up after a failure of ours, which may have left any of our state half changed."""
    SWITCH.clear()
    if THREAD.steps and (api := _abi.api()):
        api.end_training_step()
