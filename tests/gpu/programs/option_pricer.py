"""A Numba service that prices options of two terms by Monte Carlo. A few requests are slow for a known reason."""

import gc
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
from numba import config, cuda
from planting import be_a_neighbour_if_asked, serve_all

CAUSES = {
    "hard calibration": "gpu_work",
    "many paths": "gpu_work",
    "new payoff": "code_load",
    "risk report": "queued",
    "garbage": "garbage_collection",
    "neighbour": "other_process",
    "slow quote": "host",
}
FEW_PATHS, MANY_PATHS, THREADS = 1 << 16, 1 << 27, 256
config.CUDA_LOW_OCCUPANCY_WARNINGS = False
# numba-cuda 0.30 needs this name, which NumPy 2.5 has dropped.
numpy.row_stack = numpy.vstack


@cuda.jit
def calibrate(volatility, iterations):
    guess = volatility[0]
    for _ in range(iterations):
        guess = 0.5 * guess + 0.1 * math.cos(guess)
    volatility[0] = guess


@cuda.jit
def start_paths(prices, seeds, values):
    path = cuda.grid(1)
    prices[path], seeds[path], values[path] = 100, path, 0


@cuda.jit
def advance(prices, seeds, volatility):
    path = cuda.grid(1)
    seeds[path] = (seeds[path] * 1_664_525 + 1_013_904_223) & 0xFFFF_FFFF
    prices[path] *= math.exp(volatility[0] * (seeds[path] / 2**32 - 0.5))


def compile_payoff():
    strike = 90 + 20 * random.random()

    @cuda.jit
    def payoff(prices, values):
        path = cuda.grid(1)
        values[path] = max(values[path], prices[path] - strike)

    return payoff


def allocate(paths):
    return [cuda.device_array(paths, dtype) for dtype in (numpy.float32, numpy.uint32, numpy.float32)]


def stress_the_book(dates):
    for _ in range(dates):
        advance[MANY_PATHS // THREADS, THREADS](*large[:2], volatility)


def price(kind):
    """Returns the events around the calibration, if that is slow."""
    prices, seeds, values = large if kind == "many paths" else small
    grid, sample, events = (len(prices) // THREADS, THREADS), values[:64], None
    volatility.copy_to_device(numpy.array([0.3]))
    start_paths[grid](prices, seeds, values)
    if kind == "hard calibration":
        events = cuda.event(), cuda.event()
        events[0].record()
    calibrate[1, 1](volatility, 600_000 if events else 20)
    if events:
        events[1].record()
    payoff = compile_payoff() if kind == "new payoff" else usual_payoff
    for date in range(random.choice([12, 24]) if kind == "usual" else 24):
        advance[grid](prices, seeds, volatility)
        payoff[grid](prices, values)
        if date == 6:
            disturb(kind)
        if date % 2 == 1:
            sample.copy_to_host()
    return events


def disturb(kind):
    if kind == "risk report":
        reports.submit(stress_the_book, 50).result()
    elif kind == "garbage":
        gc.collect()
    elif kind == "slow quote":
        time.sleep(0.07)


small, large, volatility = allocate(FEW_PATHS), allocate(MANY_PATHS), cuda.to_device(numpy.array([0.3]))
be_a_neighbour_if_asked(stress_the_book, cuda.synchronize)
usual_payoff = compile_payoff()
trades = [{"legs": [number]} for number in range(400_000)]
reports = ThreadPoolExecutor(1)
reports.submit(stress_the_book, 1).result()
serve_all(price, CAUSES, ["many paths", "usual", "usual"], cuda.event_elapsed_time)
