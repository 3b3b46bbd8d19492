"""Compares every operator with its float64 reference on random cases, for as long as asked.

    python tests/differential/run.py --seconds 120 --workers 14
    python tests/differential/run.py --replay chunk_kda 17

It exits with 1 if a case fails, raises, hangs or kills its worker.
"""

import argparse
import collections
import faulthandler
import itertools
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

# The workers share the cores and one GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import conftest  # noqa: F401 (it extends the import path)
import jax
from operators import OPERATORS
from trials import Outcome, describe, run_case


def work(operator, seed, implementation, patience):
    """One case, in a worker. A kernel that hangs cannot be interrupted, so its process ends."""
    faulthandler.dump_traceback_later(patience, exit=True)
    try:
        return run_case(operator, seed, implementation)
    finally:
        faulthandler.cancel_dump_traceback_later()
        jax.clear_caches()  # No case uses another's programs.


class Report:
    def __init__(self, operators):
        self.cases = dict.fromkeys(operators, 0)
        self.failed = collections.defaultdict(list)
        self.worst = collections.defaultdict(dict)  # (ratio, seed) for each operator and array
        self._lock = threading.Lock()

    def add(self, operator, seed, outcome):
        with self._lock:
            self.cases[operator] += 1
            for name, ratio in outcome.ratios.items():
                self.worst[operator][name] = max(self.worst[operator].get(name, (0, seed)), (ratio, seed))
            if outcome.faults:
                self.failed[operator].append(seed)
                print(f"FAILED {describe(operator, seed)}", *outcome.faults, sep="\n    ", flush=True)

    def summarise(self):
        for operator, count in self.cases.items():
            failed = sorted(self.failed.get(operator, []))
            print(f"{operator}: {count} cases, {len(failed)} failed", *failed)
            for name, (ratio, seed) in sorted(self.worst[operator].items()):
                print(f"    {name:14} error / bound at most {ratio:.3g} (seed {seed})")
        if self.failed:
            print("To run one again, pass --replay OPERATOR SEED.")


def keep_a_worker_busy(next_case, report, implementation, patience):
    """A worker that raises is replaced, since a CUDA error spoils every later call in its process."""
    while case := next_case():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            try:
                while case:
                    report.add(*case, worker.submit(work, *case, implementation, patience).result())
                    case = next_case()
            except Exception as error:
                report.add(*case, Outcome([f"{type(error).__name__}: {error}"], {}))


def run_for(args):
    report, lock, deadline = Report(args.operators), threading.Lock(), time.monotonic() + args.seconds
    cases = ((operator, seed) for seed in itertools.count(args.seed) for operator in args.operators)

    def next_case():
        with lock:
            return next(cases) if time.monotonic() < deadline else None

    with ThreadPoolExecutor(args.workers) as threads:
        settings = next_case, report, args.implementation, args.patience
        for thread in [threads.submit(keep_a_worker_busy, *settings) for _ in range(args.workers)]:
            thread.result()
    return report


def replay(operator, seed, implementation):
    print(describe(operator, seed), flush=True)
    report = Report([operator])
    report.add(operator, seed, run_case(operator, seed, implementation))
    return report


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60, help="how long to keep starting cases")
    parser.add_argument("--seed", type=int, default=0, help="the first seed; each gives a case per operator")
    parser.add_argument("--workers", type=int, default=1, help="processes; the time goes on compiling")
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument("--implementation", choices=["cutlass", "xla"], default="cutlass")
    parser.add_argument("--patience", type=float, default=90, help="seconds after which a case has hung")
    parser.add_argument(
        "--replay", nargs=2, metavar=("OPERATOR", "SEED"), help="run one case in this process"
    )
    args = parser.parse_args(arguments)
    if args.seconds <= 0 or args.patience <= 0 or args.workers < 1 or args.seed < 0:
        parser.error("expected --seconds, --patience and --workers above 0, and --seed of at least 0")
    if args.replay and (args.replay[0] not in OPERATORS or not args.replay[1].isdecimal()):
        parser.error(f"--replay is {args.replay}; expected one of {', '.join(OPERATORS)}, and a seed")

    report = (
        replay(args.replay[0], int(args.replay[1]), args.implementation) if args.replay else run_for(args)
    )
    report.summarise()
    return 1 if report.failed or not any(report.cases.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
