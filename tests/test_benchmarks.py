"""The benchmarks' own logic. Nothing here depends on how fast this machine is."""

import importlib
import json
import pathlib
import re
import runpy
import shutil
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGE = ROOT / "docs/performance.md"
SUITES = runpy.run_path(str(ROOT / "benchmarks/run.py"))["SUITES"]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


class Card:
    """A GPU whose clock follows its load 25 ms late. A hot call halves it, and a cool one restores it."""

    def __init__(self):
        self.now, self.since, self.slowdown, self.turns = 0.0, 0.0, 1, []

    def run(self, name, seconds, slowdown):
        if self.turns[-1:] != [name]:
            self.turns.append(name)
            self.since = self.now
        if self.now - self.since > 0.025:
            self.slowdown = slowdown
        self.now += seconds * self.slowdown


@pytest.fixture
def card(load, monkeypatch):
    card = Card()
    monkeypatch.setattr(load("timing"), "perf_counter", lambda: card.now)
    return card


def test_a_contender_is_timed_on_its_own_clock(load, card):
    calls = {"cool": lambda: card.run("cool", 3e-3, 1), "hot": lambda: card.run("hot", 1e-3, 2)}
    assert load("timing").median_seconds(calls, 0.1) == pytest.approx({"cool": 3e-3, "hot": 2e-3})


def test_each_contender_follows_each_rival(load, card, monkeypatch):
    monkeypatch.setattr(load("timing"), "ROUNDS", 100)
    load("timing").median_seconds({name: lambda name=name: card.run(name, 0.02, 1) for name in "abc"})
    assert len(set(zip(card.turns, card.turns[1:], strict=False))) == 6


def test_one_disturbed_turn_does_not_count(load, card):
    durations = iter([0.02] * 5 + [1.0] + [0.02] * 100)  # The sixth call is the first that is timed.
    seconds = load("timing").median_seconds({"a": lambda: card.run("a", next(durations), 1)}, 0.04)
    assert seconds == pytest.approx({"a": 0.02})


def test_a_missing_or_failing_peer_is_named(load, monkeypatch):
    contenders = load("contenders")
    monkeypatch.setattr(contenders, "TINY", True)
    entries = {
        "ours": contenders.Contender(lambda x: 2 * x),
        "missing": contenders.Contender(lambda x: x, "no_such_package"),
        "failing": contenders.Contender(lambda x: x.reshape(7), "jax"),
    }
    problem = contenders.Problem(lambda: (contenders.normal(0, 4), contenders.normal(1, 4)), 1)
    seconds = contenders.Programs(problem, entries, [contenders.BOTH]).time()[contenders.BOTH]
    assert seconds["ours"] > 0
    assert seconds["missing"] == "not installed"
    assert seconds["failing"].startswith("failed: TypeError")


TROUBLED_CASES = """
import os, time

def case(trouble):
    def steps():
        yield
        trouble()
        return {"finished": True}
    return steps

CASES = {
    "raises": case(lambda: 1 / 0),
    "crashes": case(lambda: os._exit(1)),
    "hangs": case(lambda: time.sleep(600)),
    "works": case(lambda: None),
}
"""


@pytest.mark.slow
def test_a_case_in_trouble_loses_only_itself(load, monkeypatch, tmp_path):
    (tmp_path / "troubled.py").write_text(TROUBLED_CASES)
    monkeypatch.syspath_prepend(tmp_path)
    log = load("report").Log(tmp_path)
    load("workers").run([("troubled", ["raises", "crashes", "hangs", "works"])], log, 300, 5)
    results = load("report").load(tmp_path)["troubled"]
    assert {case: result.get("error") for case, result in results.items()} == {
        "raises": "ZeroDivisionError: division by zero",
        "crashes": "its process crashed",
        "hangs": "TimeoutError: a step took more than 5 s",
        "works": None,
    }
    assert results["works"]["finished"]
    assert len(log.failures) == 3


def sections(page):
    return dict(re.findall(r"<!-- (\w+) -->\n(.*?)<!-- /\1 -->", page.read_text(), re.DOTALL))


def test_the_page_has_a_section_for_each_suite():
    suites = {path.stem for path in (ROOT / "benchmarks/suites").glob("[a-z]*.py")}
    suites = {name for name in suites if not name.startswith("fp8_")}  # Those are the parts of `fp8`.
    assert set(sections(PAGE)) == set(SUITES) == suites


def test_an_update_rewrites_only_the_suites_that_ran(load, tmp_path):
    page = pathlib.Path(shutil.copy(PAGE, tmp_path))
    log = load("report").Log(tmp_path)
    for (case, shape), rate in zip(load("suites.grouped").LABELLED.items(), (100e12, 400e12), strict=False):
        forward = 2 * shape.m * shape.k * shape.n / rate
        seconds = {
            "forward": {"Ours": forward, "PyTorch": 2 * forward, "Dense": "not installed"},
            "forward+backward": {"Ours": 6 * forward, "PyTorch": "failed: why", "Dense": "not installed"},
        }
        log("suites.grouped", case, {"error": "a later result replaces this one"})
        log("suites.grouped", case, {"seconds": seconds, "machine": "a card"})
    with log.path.open("a") as file:
        file.write('{"suite": "cut o')

    load("report").update(page, load("report").load(tmp_path))
    before, after = sections(PAGE), sections(page)
    assert [suite for suite in before if before[suite] != after[suite]] == ["grouped"]
    assert "| 100 / 50 | 50 / failed | not installed | 2.00 / failed |" in after["grouped"]
    assert "| not run | not run |" in after["grouped"]
    assert "| **Geometric mean** | 200 (2 of 6) / 100 (2 of 6) |" in after["grouped"]
    assert "Measured on a card" in after["grouped"]


@pytest.mark.slow
def test_every_suite_runs_at_tiny_sizes(tmp_path):
    def run(*arguments):
        subprocess.run([sys.executable, ROOT / "benchmarks/run.py", *arguments], check=True)

    # At tiny sizes, most shapes of a suite are the same case.
    cases = "^b32|^dense|packed|dropout|float16|olmoe|^The same|^layer|^profile|^1 x|h8/1|512, 128"
    cases += "|768 x 50257, b|^17,|^Mixed|^16, 1,|^decode 64, 1|^Rows"
    cases += "|^Any sides, forward$|^4, 4096, 16, 128$"
    run(*SUITES, "--tiny", "--cases", cases, "--compile-timeout=600", "--run-timeout=600", "--out", tmp_path)
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert {result["suite"] for result in results} == set(SUITES)

    page = pathlib.Path(shutil.copy(PAGE, tmp_path))
    run("--report", tmp_path, "--update", page)
    assert all("a CPU at tiny sizes" in text for text in sections(page).values())
    assert (tmp_path / "attention.png").exists()
