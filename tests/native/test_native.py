"""Compiles the tile schedules and the check of buffers for the host, and compares each with brute force."""

import os
import pathlib
import subprocess

import pytest

HERE = pathlib.Path(__file__).parent


@pytest.mark.parametrize(
    "check", ["attention_schedule", "decode_shares", "grouped_schedule", "paged_schedule", "placement"]
)
@pytest.mark.slow
def test_agrees_with_brute_force(check, tmp_path):
    program = tmp_path / check
    flags = ["-std=c++20", "-O1", "-ftrapv", "-D_GLIBCXX_ASSERTIONS", f"-I{HERE.parents[1] / 'csrc'}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, HERE / f"{check}.cc", "-o", program], check=True)
    run = subprocess.run([program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout.split()[0]) > 100_000
