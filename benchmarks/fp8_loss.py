"""Trains the `moe` model twice, in bfloat16 and with --fp8, and compares the final validation losses.

python benchmarks/fp8_loss.py --data_dir WIKITEXT_2 [more flags of train_moe_wikitext103.py]

The two runs share a GPU, their seed and their batches. It fails if the losses differ by more than 1%.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "examples" / "train_moe_wikitext103.py"
TOLERANCE = 0.01

# Two passes over WikiText-2. With more, the model overfits.
FLAGS = "--bf16 --seq_len=512 --batch_size=16 --max_steps=600 --eval_steps=600 --save_steps=0"


def final_loss(folder: Path, flags: list[str]) -> float:
    paths = [f"--output_dir={folder / 'run'}", f"--tokenized_cache={folder / 'tokens'}"]
    command = [
        sys.executable,
        str(SCRIPT),
        *FLAGS.split(),
        "--logging_steps=100",
        *paths,
        *flags,
        *sys.argv[1:],
    ]
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(output, flush=True)
    return math.log(json.loads(output.splitlines()[-1])["validation_ppl"])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        wide, narrow = pool.map(final_loss, (Path(folder, x) for x in ("bf16", "fp8")), ([], ["--fp8"]))
    gap = narrow / wide - 1
    print(f"Validation loss: {wide:.4f} in bfloat16, {narrow:.4f} with --fp8 ({gap:+.2%})")
    sys.exit(0 if abs(gap) <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
