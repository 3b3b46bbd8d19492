"""Measures the perplexity of a `llama` model on WikiText. See docs/training.md, or --help."""

from jax_flashattn.models import LlamaConfig
from wikitext_lm import evaluate

if __name__ == "__main__":
    evaluate.main(LlamaConfig)
