"""examples/paged_decoding.py, as a user runs it."""

import json
import pathlib
import runpy
import sys

import pytest

import jax_flashattn as jfa

SCRIPT = str(pathlib.Path(__file__).parents[2] / "examples" / "paged_decoding.py")


def run(monkeypatch, capsys, implementation):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--implementation", implementation])
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(SCRIPT, run_name="__main__")
    return ending.value.code, capsys.readouterr().out.splitlines()


@pytest.mark.slow
def test_requests_come_and_go_in_one_program(implementation, monkeypatch, capsys):
    traces, attend = [], jfa.paged_attention
    monkeypatch.setattr(jfa, "paged_attention", lambda *a, **k: traces.append(1) or attend(*a, **k))
    status, lines = run(monkeypatch, capsys, implementation)
    assert status == 0 and "passed" in lines[-1]
    assert len(traces) == 1
    steps = [json.loads(line[line.index("[") :]) for line in lines[1:-1]]
    assert any(min(counts) == 1 < max(counts) for counts in steps), "No step mixes decoding with a prompt"
    assert {1, 4} <= set(map(len, steps))


@pytest.mark.slow
def test_a_wrong_result_fails(monkeypatch, capsys):
    monkeypatch.setattr(jfa, "paged_attention", lambda query, *_, **__: query * float("nan"))
    status, lines = run(monkeypatch, capsys, "xla")
    assert status == 1 and "FAILED" in lines[-1]
