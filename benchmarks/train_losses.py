"""Compares the `moe` model's losses, step by step, while they fall by 3 nats: kernels and portable path.

Training magnifies rounding, and a GPU sums in an order that varies from run to run. So the table also has the
gap between two runs of the portable path, and the gap when both paths are given the same weights.

Takes the training script's flags:

    PYTHONPATH=examples python benchmarks/train_losses.py --data_dir DIR --implementation cutlass
"""

import jax
import numpy as np
from timing import print_table
from train_paths import Experiment

from wikitext_lm.step import initial_state, train_step
from wikitext_lm.train import make_recipe

SEEDS = 8  # From --seed on. Each has its own weights and batches; dropout is the same for all.
FALL = 3.0


def follow(experiment: Experiment, programs: list[jax.stages.Compiled], seed: int) -> np.ndarray:
    """Losses [5, steps]: asked, portable, portable again, float32, and portable at the asked weights."""
    asked, portable, exact = programs
    runs = [asked, portable, portable, exact]
    states = [initial_state(experiment.weights(seed))] * len(runs)
    batches = experiment.batches(seed)
    losses = []
    for step in range(experiment.args.max_steps):
        batch = batches[step]
        results = [run(state, batch) for run, state in zip(runs, states, strict=True)]
        losses.append([float(metrics["loss"]) for _, metrics in [*results, portable(states[0], batch)]])
        states = [state for state, _ in results]
        if max(losses[-1]) <= losses[0][0] - FALL:
            break
    return np.transpose(losses)


def main() -> None:
    experiment = Experiment()
    recipe = make_recipe(experiment.args)
    programs = experiment.compile(
        lambda model, state, batch: train_step(model, recipe, state, batch),
        initial_state(experiment.weights(0)),
        experiment.batches(0)[0],
    )

    rows = []
    for seed in range(recipe.seed, recipe.seed + SEEDS):
        asked, portable, again, exact, at_asked_weights = follow(experiment, programs, seed)
        pairs = [(asked, portable), (again, portable), (portable, exact), (asked, at_asked_weights)]
        gaps = [f"{np.max(np.abs(a / b - 1)):.3%}" for a, b in pairs]
        rises = " / ".join(f"{np.diff(run, prepend=run[0]).max():.2f}" for run in (asked, portable, exact))
        rows.append([str(seed), str(len(asked)), f"{asked[0] - asked[-1]:.2f}", *gaps, rises])

    print("\nThe widest gap at any step, and the loss's largest rise in a step (asked / portable / float32):")
    gap_names = ["asked - portable", "portable twice", "portable - float32", "same weights"]
    print_table(["seed", "steps", "fall", *gap_names, "rise"], rows)


if __name__ == "__main__":
    main()
