"""Continuous batching over one attention layer, checked against dense attention.

Requests come and go, and all start with the same prefix, whose pages they share. Each step gives every
request one token or a chunk of its prompt. Its shapes never change, so it is compiled once.
"""

import argparse
import dataclasses
import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_flashattn as jfa

FEATURES, HEADS, KV_HEADS, DIM = 64, 4, 2, 64
PAGE_SIZE, PAGES, TABLE_WIDTH = 16, 32, 12
SEQUENCES, TOKENS = 4, 48  # The most that a step holds.
PREFIX = 2 * PAGE_SIZE  # Only full pages can be shared, since nothing is written to them any more.

Cache = tuple[jax.Array, jax.Array]  # Keys and values, [PAGES, PAGE_SIZE, KV_HEADS, DIM].


@dataclasses.dataclass
class Request:
    inputs: np.ndarray  # [tokens, FEATURES]. A model would make those after the prompt from its outputs.
    prompt_length: int
    pages: list[int]
    length: int  # The tokens that are in the cache.
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)


def project(weights: jax.Array, x: jax.Array) -> list[jax.Array]:
    """Queries, keys and values, each [tokens, heads, DIM]."""
    return jnp.split(jnp.einsum("tf,fhd->thd", x, weights), [HEADS, HEADS + KV_HEADS], axis=1)


# Donating the cache lets XLA update it in place.
@functools.partial(jax.jit, donate_argnames="cache", static_argnames="implementation")
def layer(
    weights: jax.Array, cache: Cache, x: jax.Array, batch: dict[str, Any], implementation: Any
) -> tuple[jax.Array, Cache]:
    query, key, value = project(weights, x)
    cache = jfa.write_pages(cache[0], key, **batch), jfa.write_pages(cache[1], value, **batch)
    return jfa.paged_attention(query, *cache, **batch, implementation=implementation), cache


class Server:
    def __init__(self, weights: jax.Array, implementation: str | None) -> None:
        self.layer = functools.partial(layer, weights, implementation=implementation)
        shape = (PAGES, PAGE_SIZE, KV_HEADS, DIM)
        # No unused slot reaches a result, so a freed page needs no clearing.
        self.cache = jnp.full(shape, jnp.nan, jnp.bfloat16), jnp.full(shape, jnp.nan, jnp.bfloat16)
        self.free_pages = list(range(PAGES))
        self.running: list[Request] = []

    def admit(self, request: Request) -> bool:
        """Reserves all the pages that the request will need, if there is room."""
        needed = -(-len(request.inputs) // PAGE_SIZE) - len(request.pages)
        if len(self.running) == SEQUENCES or needed > len(self.free_pages):
            return False
        request.pages = request.pages + [self.free_pages.pop() for _ in range(needed)]
        self.running.append(request)
        return True

    def step(self) -> list[int]:
        """Advances the running requests, and returns how many tokens each got."""
        x = np.zeros((TOKENS, FEATURES), jnp.bfloat16)
        table = np.zeros((SEQUENCES, TABLE_WIDTH), np.int32)
        lengths, starts = np.zeros(SEQUENCES, np.int32), np.zeros(SEQUENCES + 1, np.int32)
        for n, request in enumerate(self.running):
            room = TOKENS - starts[n] - (len(self.running) - n - 1)  # Each later request needs a token too.
            count = int(np.clip(request.prompt_length - request.length, 1, room))
            starts[n + 1 :] = starts[n] + count  # A sequence with no queries does nothing.
            x[starts[n] : starts[n + 1]] = request.inputs[request.length :][:count]
            request.length += count
            table[n, : len(request.pages)], lengths[n] = request.pages, request.length

        batch = {"page_table": table, "key_value_seq_lengths": lengths, "query_starts": starts}
        out, self.cache = self.layer(self.cache, x, batch)
        for request, rows in zip(self.running, np.split(np.asarray(out), starts[1:]), strict=False):
            request.outputs.append(rows)
        return np.diff(starts)[: len(self.running)].tolist()

    def retire(self) -> None:
        """Frees the finished requests' own pages."""
        for request in self.running:
            if request.length == len(request.inputs):
                self.free_pages += request.pages[PREFIX // PAGE_SIZE :]
        self.running = [request for request in self.running if request.length < len(request.inputs)]


@jax.jit
def dense(weights: jax.Array, x: jax.Array) -> jax.Array:
    """In float32, on a request's whole text."""
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(
            *(a.astype(jnp.float32) for a in project(weights, x)), is_causal=True
        )


def error(weights: jax.Array, request: Request) -> float:
    """The largest difference from dense attention, relative to the largest output."""
    length = len(request.inputs)
    padded = np.pad(request.inputs, [(0, TABLE_WIDTH * PAGE_SIZE - length), (0, 0)])  # One shape for all.
    expected = np.asarray(dense(weights, padded))[PREFIX:length]
    return (
        np.abs(np.concatenate(request.outputs).astype(np.float32) - expected).max() / np.abs(expected).max()
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--implementation", choices=["cutlass", "xla"], help="default: the kernels where they can serve"
    )
    implementation = parser.parse_args().implementation
    rng = np.random.default_rng(0)

    def normal(*shape: int, deviation: float = 1) -> np.ndarray:
        return rng.normal(0, deviation, shape).astype(jnp.bfloat16)

    weights = jnp.asarray(normal(FEATURES, HEADS + 2 * KV_HEADS, DIM, deviation=FEATURES**-0.5))
    server = Server(weights, implementation)
    prefix = Request(normal(PREFIX, FEATURES), PREFIX, pages=[], length=0)
    server.admit(prefix)
    server.step()
    server.retire()

    requests = []
    for prompt, answer in rng.integers((1, 2), (130, 12), (10, 2)).tolist():
        inputs = np.concatenate([prefix.inputs, normal(prompt + answer, FEATURES)])
        requests.append(Request(inputs, PREFIX + prompt, prefix.pages, length=PREFIX))

    print("waiting  free pages  tokens of each running request")
    waiting = list(requests)
    while waiting or server.running:
        if waiting and server.admit(waiting[0]):
            waiting.pop(0)
        print(f"{len(waiting):7}  {len(server.free_pages):10}  {server.step()}")
        server.retire()

    worst = np.max([error(weights, request) for request in requests])
    passed = worst < 2 * jnp.finfo(jnp.bfloat16).eps
    print(f"Largest error against dense attention: {worst:.1e}, {'passed' if passed else 'FAILED'}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
