"""Compares the `moe` model's first-step gradients: the kernels and the portable path, against float32.

Takes the training script's flags:

    PYTHONPATH=examples python benchmarks/train_gradients.py --data_dir DIR --implementation cutlass
"""

import jax
import numpy as np
from timing import print_table
from train_paths import Experiment

from wikitext_lm.step import gradients


def main() -> None:
    experiment = Experiment()
    seed = experiment.args.seed
    inputs = (
        experiment.weights(seed),
        experiment.batches(seed)[0],
        jax.random.fold_in(jax.random.key(seed), 0),
    )
    results = [jax.device_get(program(*inputs)) for program in experiment.compile(gradients, *inputs)]
    print("losses:", ", ".join(f"{losses['loss']:.6f}" for _, losses in results))
    asked, portable, exact = (grads for grads, _ in results)

    def distance(a: dict[str, np.ndarray], b: dict[str, np.ndarray], part: str) -> str:
        names = [name for name in exact if part in name]
        squares = sum(np.square(a[name] - b[name]).sum() for name in names)
        return f"{np.sqrt(squares / sum(np.square(exact[name]).sum() for name in names)):.2e}"

    pairs = [(asked, portable), (asked, exact), (portable, exact)]
    parts = ["", "embedding", "norm", "query", "key", "value", "attention.out", "router", "up", "down"]
    print("\nThe norm of each difference, over that of the float32 gradient:")
    print_table(
        ["weights", "asked - portable", "asked - float32", "portable - float32"],
        [[part or "all", *(distance(a, b, part) for a, b in pairs)] for part in parts],
    )


if __name__ == "__main__":
    main()
