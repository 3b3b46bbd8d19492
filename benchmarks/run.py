"""Runs benchmark suites, or turns their results into tables.

python benchmarks/run.py [SUITE ...] --out DIR
python benchmarks/run.py --report DIR [--update docs/performance.md]
"""

import argparse
import importlib
import os
import re
import sys
from pathlib import Path

# In the order of their turns. `training` is last, since it needs the memory that the others' workers hold.
DEFAULT_SUITES = (
    "attention",
    "options",
    "decode",
    "paged",
    "wide",
    "accuracy",
    "grouped",
    "grouped_options",
    "slices",
    "experts",
    "fp8",
    "multi_matmul",
    "kda",
    "loss",
    "generation",
    "training",
)
SUITES = ("autotune", "sm80", *DEFAULT_SUITES)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all but the first two)")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--out", type=Path, metavar="DIR", help="run, and add the results to this folder")
    action.add_argument("--report", type=Path, metavar="DIR", help="print the tables of this folder")
    add("--update", type=Path, metavar="PAGE", help="with --report, write the tables into this page instead")
    add("--cases", default="", metavar="REGEX", help="run only the cases whose names match")
    add("--no-peers", action="store_true", help="time only this package")
    add("--tiny", action="store_true", help="try the benchmarks themselves, on the CPU at tiny sizes")
    add("--compile-timeout", type=float, default=150, metavar="S", help="for one case (default: 150)")
    add("--run-timeout", type=float, default=45, metavar="S", help="for one case (default: 45)")
    args = parser.parse_args()
    if unknown := sorted(set(args.suites) - set(SUITES)):
        parser.error(f"unknown suites {unknown}; expected any of {', '.join(SUITES)}")
    if args.update and not args.report:
        parser.error("--update needs --report")
    try:
        re.compile(args.cases)
    except re.error as error:
        parser.error(f"--cases is not a regular expression: {error}")
    return args


def set_environment(args: argparse.Namespace) -> None:
    """The workers inherit it."""
    os.environ["BENCHMARK_TINY"] = str(int(args.tiny))
    os.environ["BENCHMARK_NO_PEERS"] = str(int(args.no_peers))
    if args.tiny or args.report:
        os.environ["JAX_PLATFORMS"] = "cpu"
    # The workers, and PyTorch within them, share the GPU. The last one may need nearly all of it.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")


def measure(args: argparse.Namespace) -> None:
    import report
    import workers

    shares = []
    for suite in (x for x in SUITES if x in (args.suites or DEFAULT_SUITES)):
        module = importlib.import_module(f"suites.{suite}")
        cases = [name for name in module.CASES if re.search(args.cases, name)]
        count = min(len(cases), 1 if args.tiny else module.WORKERS)
        shares += [(module.__name__, cases[i::count]) for i in range(count)]
    if not shares:
        sys.exit(f"No case matches {args.cases!r}.")
    log = report.Log(args.out)
    workers.run(shares, log, args.compile_timeout, args.run_timeout)
    report.print_summaries(report.load(args.out))
    if log.failures:
        sys.exit("\n".join(["\nFailed:", *log.failures]))


def write_report(args: argparse.Namespace) -> None:
    import report

    try:
        suites = {k: v for k, v in report.load(args.report).items() if k in (args.suites or SUITES)}
        if args.update:
            report.update(args.update, suites)
        else:
            for suite, results in suites.items():
                print(f"## {suite}\n\n{report.section(suite, results)}\n")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot report: {error}")
    report.print_summaries(suites)


def main() -> None:
    args = parse_arguments()
    set_environment(args)  # Before the imports of JAX and of the suites, which read it.
    if args.report:
        write_report(args)
    else:
        measure(args)


if __name__ == "__main__":
    main()
