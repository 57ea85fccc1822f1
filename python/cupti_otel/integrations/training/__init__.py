"""Finds the steps, phases and layers of a PyTorch program that has no annotations.

`steps.py` decides where steps and phases begin. It hears of the loop from `loop.py` (loaders, backward passes,
optimizers and checkpoints), `modules.py` (calls of modules) and `compiled.py` (calls of compiled code). In the steps
that the library asks for, `layers.py` says which layer is running, under the name that `names.py` gives it.
`memory.py` reads the allocator once in each step, and `growth.py` finds the lines behind a leak.

Nothing here changes a tensor or stores anything on a model, so results, pickles and copies are as they are untraced.
"""

from __future__ import annotations

import os
import sys

from ..._patching import Integration


def follow(integration: Integration) -> None:
    # A program can have a `torch` of its own, such as a mock.
    if "torch.nn" not in sys.modules:
        return
    from . import compiled, layers, loop, memory, modules, names, steps

    os.register_at_fork(after_in_child=steps.forget_threads)
    integration.when_off(steps.stop)
    integration.when_interrupted(steps.recover)
    for part in (names, layers, modules, loop, compiled, memory):
        part.follow(integration)
