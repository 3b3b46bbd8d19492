"""Trains the `llama` variant on WikiText. See docs/training.md, or --help."""

from jax_flashattn.models import LlamaConfig
from wikitext_lm import train

if __name__ == "__main__":
    train.main(LlamaConfig)
