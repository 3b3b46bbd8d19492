"""examples/flash_attention.py and examples/masks.py, as a user runs them."""

import pathlib
import runpy
import sys

import pytest

import jax_flashattn as jfa

SCRIPT = str(pathlib.Path(__file__).parents[2] / "examples" / "flash_attention.py")
MASKS = str(pathlib.Path(SCRIPT).with_name("masks.py"))


def run(monkeypatch, flags, script=SCRIPT):
    monkeypatch.setattr(sys, "argv", [script, *flags.split()])
    runpy.run_path(script, run_name="__main__")


@pytest.mark.parametrize(("flags", "share"), [("", 1), ("--causal --dtype float16", 0.5)])
@pytest.mark.slow
def test_example(implementation, monkeypatch, capsys, flags, share):
    run(monkeypatch, f"--batch 2 --length 300 --heads 3 --dim 32 {flags} --implementation {implementation}")
    printed = capsys.readouterr().out
    assert "passed" in printed
    assert ("the portable path" in printed) == (implementation == "xla")
    rows = [line.split()[1:] for line in printed.splitlines() if line.startswith(("flash ", "standard "))]
    assert len(rows) == 2
    for error, milliseconds, rate, _ in (map(float, row) for row in rows):
        assert 0 < error < 4e-3
        assert rate * milliseconds * 1e9 == pytest.approx(share * 4 * 2 * 3 * 300**2 * 32, rel=0.15)


@pytest.mark.slow
def test_a_wrong_result_fails(monkeypatch, capsys):
    monkeypatch.setattr(jfa, "dot_product_attention", lambda query, key, value, **_: value)
    with pytest.raises(SystemExit, match="1"):
        run(monkeypatch, "--batch 1 --length 16")
    assert "FAILED" in capsys.readouterr().out


def test_bad_flag(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(monkeypatch, "--length 0")
    assert "positive integer" in capsys.readouterr().err


@pytest.mark.slow
def test_masks_example(implementation, monkeypatch, capsys):
    run(
        monkeypatch,
        f"--length 256 --heads 1 --dim 8 --masks prefix window --implementation {implementation}",
        MASKS,
    )
    printed = capsys.readouterr().out
    assert "prefix: 62.5% of blocks" in printed
    assert "  ++. . .\n  ##++. .\n  ####++.\n  ######++\n" in printed
    assert printed.count("passed") == 2
