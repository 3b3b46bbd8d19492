"""A few seconds of the differential test, and proof that it notices what it is there for."""

import multiprocessing
import os
import signal
import threading
import time

import jax
import numpy as np
import pytest
import run
from element_bounds import Expected
from operators import OPERATORS, Trial
from trials import compare, describe, poison_free_memory, run_case, run_trial


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("operator", OPERATORS)
def test_random_cases(implementation, operator, seed):
    faults = run_case(operator, seed, implementation).faults
    assert not faults, "\n".join([describe(operator, seed), *faults])


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_fault_in_one_small_element_is_caught(operator):
    draw, prepare = OPERATORS[operator]
    expected = prepare(draw(1), "xla").expected
    right = {name: x.value for name, x in expected.items()}
    assert not compare(right, expected).faults
    assert compare({"out": right["out"]}, expected).faults  # The gradients are missing.

    sizes = np.abs(right["out"])
    place = np.unravel_index(np.argmin(np.abs(sizes - np.median(sizes[sizes > 0]))), sizes.shape)
    for factor in (1.25, np.nan):
        wrong = right["out"].copy()
        wrong[place] *= factor
        (fault,) = compare(right | {"out": wrong}, expected).faults
        assert fault.startswith("out: 1 of") and f"at {tuple(map(int, place))}" in fault


def test_slices_hold_the_operands():
    inputs = {"x": np.float16([[1, 2, 3]]), "n": np.int32([4]), "mask": np.array(False), "static": 5}
    actual = run_trial(Trial(inputs, dict, {}), offsets=(1, 3), seed=0)
    expected = {name: Expected(np.asarray(x, np.float64), 0) for name, x in inputs.items()}
    assert not compare(actual, expected).faults


def test_memory_that_nobody_writes_holds_nan(kernels):
    unwritten = jax.jit(lambda: jax.lax.empty((300, 1000), np.float32)).lower().compile()
    jax.device_put(np.zeros((300, 1000), np.float32)).block_until_ready().delete()
    poison_free_memory([4 * 300 * 1000])
    assert np.isnan(unwritten()).all()


def test_the_command_replays_a_case(capsys):
    assert run.main(["--replay", "grouped_matmul", "0", "--implementation", "xla"]) == 0
    printed = capsys.readouterr().out
    assert "grouped_matmul: 1 cases, 0 failed" in printed and "error / bound at most" in printed


@pytest.mark.slow
def test_a_dead_worker_fails_the_command(capsys):
    others = set(multiprocessing.active_children())

    def kill_the_worker():
        while not (started := set(multiprocessing.active_children()) - others):
            time.sleep(0.01)
        time.sleep(0.3)  # Until the run has no time left to start another.
        os.kill(started.pop().pid, signal.SIGKILL)

    threading.Thread(target=kill_the_worker, daemon=True).start()
    assert run.main(["--seconds", "0.2", "--seed", "7", "--operators", "chunk_kda"]) == 1
    printed = capsys.readouterr().out
    assert f"FAILED {describe('chunk_kda', 7)}" in printed and "BrokenProcessPool" in printed
