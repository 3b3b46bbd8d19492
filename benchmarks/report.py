"""Stores results, a line of JSON each, and turns them into the tables of docs/performance.md."""

import importlib
import json
import re
import threading
import time
from pathlib import Path

from workers import Result

FILE = "results.jsonl"


def failures(result: Result) -> list[str]:
    """What went wrong in a case. A peer that is not installed does not count."""
    if "error" in result:
        return [result["error"]]
    figures = (
        item for key in ("seconds", "errors") for x in result.get(key, {}).values() for item in x.items()
    )
    return [f"{name} {x}" for name, x in figures if isinstance(x, str) and x.startswith("failed")]


class Log:
    """Appends each result to the folder's file as it arrives, and prints it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / FILE
        self.failures: list[str] = []
        self.start = time.monotonic()
        self.lock = threading.Lock()

    def __call__(self, module: str, case: str, result: Result) -> None:
        suite = module.rpartition(".")[2]
        times = [
            f"{name} {x * 1e3:.3f} ms" if isinstance(x, float) else f"{name} {x}"
            for by_name in result.get("seconds", {}).values()
            for name, x in by_name.items()
        ]
        with self.lock, self.path.open("a") as file:
            print(json.dumps({"suite": suite, "case": case} | result), file=file)
            self.failures += [f"{suite}, {case}: {x}" for x in failures(result)]
            said = result.get("error") or ", ".join(times)
            print(f"{time.monotonic() - self.start:4.0f} s  {suite}, {case}  {said}", flush=True)


def load(folder: Path) -> dict[str, dict[str, Result]]:
    """The latest result of each case, by suite."""
    suites: dict[str, dict[str, Result]] = {}
    # What follows the last line break is empty, or a line that was cut off.
    for line in (folder / FILE).read_text().split("\n")[:-1]:
        result = json.loads(line)
        suites.setdefault(result["suite"], {})[result["case"]] = result
    return suites


def section(suite: str, results: dict[str, Result]) -> str:
    # The longest description names PyTorch, if any case used it.
    machine = max((x.get("machine", "") for x in results.values()), key=len)
    tables = importlib.import_module(f"suites.{suite}").report(results)
    return f"{tables}\n\n*Measured on {machine}.*" if machine else tables


def replace_section(page: str, suite: str, text: str) -> str:
    start, end = f"<!-- {suite} -->", f"<!-- /{suite} -->"
    page, count = re.subn(f"{start}.*?{end}", lambda _: f"{start}\n{text}\n{end}", page, flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"the page must have one {start} followed by one {end}")
    return page


def update(path: Path, suites: dict[str, dict[str, Result]]) -> None:
    """Rewrites the sections of these suites, and their plots, which lie beside the page."""
    page = path.read_text(encoding="utf-8")
    for suite, results in suites.items():
        page = replace_section(page, suite, section(suite, results))
    path.write_text(page, encoding="utf-8")
    for suite, results in suites.items():
        if plot := getattr(importlib.import_module(f"suites.{suite}"), "plot", None):
            plot(results, path.with_name(f"{suite}.png"))


def print_summaries(suites: dict[str, dict[str, Result]]) -> None:
    for suite, results in suites.items():
        if summary := getattr(importlib.import_module(f"suites.{suite}"), "summary", None):
            print(f"\n{suite}\n\n{summary(results)}")
