"""Times contenders side by side.

A GPU lowers its clock when it reaches its power limit, and needs a while to do so. A contender that is timed
right after a cooler rival therefore runs on that rival's higher clock. So every turn first runs untimed, to
settle on the contender's own clock, and each round takes the contenders in a new random order.
"""

import collections
import os
import pathlib
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from time import perf_counter

import jax

ROUNDS = 5
TURN_SECONDS = float(os.environ.get("ROUND_MS", 40)) / 1e3

# A JAX or PyTorch computation. A JAX one must return its results, so that they can be waited for.
Call = Callable[[], object]


def seconds_per_call(call: Call, count: int) -> float:
    """Queues `count` calls back to back, and waits for the last."""
    start = perf_counter()
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (perf_counter() - start) / count


def median_seconds(calls: Mapping[str, Call], turn_seconds: float = TURN_SECONDS) -> dict[str, float]:
    """The seconds that each call takes in its median round. Each must have run once already."""
    counts = {name: max(2, round(turn_seconds / seconds_per_call(call, 3))) for name, call in calls.items()}
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        order = list(calls)
        random.shuffle(order)
        for name in order:
            seconds_per_call(calls[name], counts[name])  # Settles the clock.
            rounds[name].append(seconds_per_call(calls[name], counts[name]))
    return {name: statistics.median(seconds) for name, seconds in rounds.items()}


def kernel_seconds(function: Call, calls: int = 10) -> collections.Counter[str]:
    """The GPU time of one call, by kernel, from the profiler."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready([function() for _ in range(calls)])
        profile = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    seconds: collections.Counter[str] = collections.Counter()
    gpu = profile.find_plane_with_name("/device:GPU:0")
    for line in gpu.lines if gpu is not None else ():
        if line.name.startswith("Stream"):
            for event in line.events:
                seconds[event.name] += event.duration_ns / 1e9 / calls
    return seconds
