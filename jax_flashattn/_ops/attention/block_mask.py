"""`block_mask`: evaluates a rule strip by strip, into the form that bitmaps.py describes.

A first pass finds which blocks are empty, full or partial. A second makes the bitmaps of the partial ones.
"""

import dataclasses
import functools
import json
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _core
from ..._core.arguments import as_array, check_counts, describe, static
from . import bitmaps
from .bitmaps import EMPTY, EMPTY_AND_FULL, FIRST_PARTIAL, FULL, SIZE

Rule = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], Any]

# XLA may keep a strip's pairs in memory, so a strip is a small part of the mask, within these many blocks.
_STRIPS = 8
_MIN_STRIP, _MAX_STRIP = 64, 8192


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_blocks", "_bitmaps", "_overflowed"],
    meta_fields=["query_length", "key_length"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """A mask in blocks of 64 x 64 pairs, for the `mask` of attention. `block_mask` makes it.

    It is a pytree. If it has a batch axis, that is the first axis of every leaf.

    Attributes:
        query_length: T.
        key_length: S.
    """

    query_length: int
    key_length: int
    _blocks: jax.Array  # int32[..., heads or 1, T / 64, S / 64]
    _bitmaps: jax.Array  # uint32[..., N, 2, 64, 2]
    _overflowed: jax.Array | None  # bool[...], if there was a limit

    @property
    def density(self) -> jax.Array:
        """The share of blocks that are not empty, which attention visits. A float32 scalar."""
        density = jnp.mean(self._blocks != EMPTY, dtype=jnp.float32)
        return density if self._overflowed is None else jnp.where(self._overflowed.any(), jnp.nan, density)

    def to_dense(self) -> jax.Array:
        """The mask as bool[batch or 1, heads or 1, T, S].

        If `max_partial_blocks` was exceeded, this raises; when traced, it hides all of such a batch row.
        """
        rows = jnp.arange(self.query_length, dtype=jnp.int32)
        dense = bitmaps.unpack(self._blocks, jnp.expand_dims(self._bitmaps, -5), rows, 0, self.key_length)
        if self._overflowed is not None:
            if static(self._overflowed.any()) is True:
                raise ValueError("the mask has more partial blocks than max_partial_blocks; expected no more")
            dense &= ~self._overflowed[..., None, None, None]
        return dense if dense.ndim > 3 else dense[None]

    def __repr__(self) -> str:
        return f"BlockMask(query_length={self.query_length}, key_length={self.key_length})"


# So that an exported program can take a mask as an argument.
jax.export.register_pytree_node_serialization(
    BlockMask,
    serialized_name="jax_flashattn.BlockMask",
    serialize_auxdata=lambda lengths: json.dumps(lengths).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
    from_children=lambda lengths, leaves: BlockMask(*lengths, *leaves),
)


def block_mask(
    rule: Rule,
    query_length: int,
    key_length: int,
    *,
    batch: int | None = None,
    heads: int | None = None,
    max_partial_blocks: int | None = None,
) -> BlockMask:
    """Makes a mask with which attention skips hidden blocks. No T x S array exists, even while it is built.

    A rule that reads no traced array is evaluated at once, under `jit` too, and equal blocks are stored once.
    Otherwise the mask has room for every block to be partial, which is T x S / 4 bytes a batch row and head.

    Args:
        rule: `rule(b, h, i, j)` says whether query i sees key j in batch row b and head h. It gets int32
            arrays that broadcast against each other, acts on each element alone, and may index JAX arrays.
            i counts the rows of `query` from 0, whatever `query_offset` is.
        query_length: T.
        key_length: S.
        batch: The batch size, if the rule reads b. With None, b is 0 and one mask serves all rows.
        heads: The number of query heads, if the rule reads h. With None, h is 0.
        max_partial_blocks: Room for so many partly visible blocks in each batch row, at 1 KiB each, whether
            or not the rule is traced. A row that has more gives NaN in attention's results and gradients.
    """
    if not callable(rule):
        raise TypeError(f"rule is {describe(rule):.80}; expected a function of (b, h, i, j)")
    sizes = {
        "batch": 1 if batch is None else batch,
        "heads": 1 if heads is None else heads,
        "query_length": query_length,
        "key_length": key_length,
    }
    for name, size in sizes.items():
        if isinstance(size, jax.core.Tracer):
            raise TypeError(f"{name} is {describe(size)}; expected a positive integer, not traced")
    check_counts(**sizes)
    limit = static(max_partial_blocks)
    if limit is not None and (type(limit) is not int or limit < 0):
        raise ValueError(f"max_partial_blocks is {describe(limit)}; expected None or an int of at least 0")
    grid = _Grid(rule, *map(operator.index, sizes.values()))
    if max(grid.batch * grid.blocks, grid.queries, grid.keys) >= 2**30:
        raise ValueError(
            f"the mask has shape {(grid.batch, grid.heads, grid.queries, grid.keys)}; expected lengths below "
            f"2^30, and fewer than 2^30 blocks of {SIZE} x {SIZE}"
        )

    is_concrete = grid.is_concrete()
    leaves = _compact(grid) if is_concrete and limit is None else jax.jit(lambda: _reserved(grid, limit))()
    if batch is None:
        leaves = jax.tree.map(lambda x: x[0], leaves)
    return BlockMask(grid.queries, grid.keys, *jax.tree.map(jnp.asarray, leaves))


@dataclasses.dataclass(frozen=True)
class _Grid:
    """A rule's blocks. In a batch row they are numbered by head, then by queries, then by keys."""

    rule: Rule
    batch: int
    heads: int
    queries: int
    keys: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.heads, bitmaps.block_count(self.queries), bitmaps.block_count(self.keys)

    @property
    def blocks(self) -> int:
        return math.prod(self.shape)

    @property
    def strip(self) -> int:
        """The blocks of each batch row that are evaluated at once."""
        most = min(max(-(-self.batch * self.blocks // _STRIPS), _MIN_STRIP), _MAX_STRIP)
        return min(-(-most // self.batch), self.blocks)

    def is_concrete(self) -> bool:
        """Whether the rule can run now. Inside `shard_map` it may read which device it is on."""
        traced = jax.make_jaxpr(lambda: self.visible(jnp.zeros((self.batch, 1), jnp.int32)))()
        reads_tracer = any(isinstance(x, jax.core.Tracer) for x in traced.consts)
        return not (reads_tracer or traced.effects or jax.sharding.get_abstract_mesh().manual_axes)

    def visible(self, numbers: jax.Array, transposed: bool = False) -> jax.Array:
        """bool[batch, n, 64, 64] for the blocks int32[batch or 1, n]. Past its edge the mask repeats it."""
        _, rows, columns = self.shape
        number = numbers[..., None, None]
        across = jnp.arange(SIZE, dtype=jnp.int32).reshape(1, 1, 1, SIZE)
        down = across.swapaxes(2, 3)
        query, key = (across, down) if transposed else (down, across)
        b = jnp.arange(self.batch, dtype=jnp.int32).reshape(-1, 1, 1, 1)
        i = jnp.minimum(number // columns % rows * SIZE + query, self.queries - 1)
        j = jnp.minimum(number % columns * SIZE + key, self.keys - 1)
        try:
            result = self.rule(b, number // (rows * columns), i, j)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(
                "rule needs the values of its arguments; expected one that JAX can trace. Use &, | and "
                "jnp.where for `and`, `or` and `if`, and index JAX arrays, not NumPy's"
            ) from error
        result, shape = as_array("the result of rule", result), (self.batch, numbers.shape[1], SIZE, SIZE)
        if result.dtype != jnp.bool_:
            raise TypeError(f"rule returns dtype {result.dtype}; expected bool, True where visible")
        fits = result.ndim == 4 and all(n in (1, full) for n, full in zip(result.shape, shape, strict=True))
        if not fits and result.size != 1:
            raise ValueError(
                f"rule returns shape {result.shape} for arguments that broadcast to {shape}; expected one "
                "value for each element"
            )
        return jnp.broadcast_to(result if fits else result.reshape(()), shape)

    def classify(self) -> jax.Array:
        """int32[batch, blocks]: EMPTY, FULL or FIRST_PARTIAL."""

        def classify_strip(start: jax.Array) -> jax.Array:
            numbers = jnp.minimum(start + jnp.arange(self.strip, dtype=jnp.int32), self.blocks - 1)
            # One reduction finds both whether a pair is hidden (bit 0) and whether one is visible (bit 1).
            return lax.reduce_or(self.visible(numbers[None]).astype(jnp.uint8) + 1, (2, 3))

        found = lax.map(classify_strip, jnp.arange(0, self.blocks, self.strip, dtype=jnp.int32))
        return found.swapaxes(0, 1).reshape(self.batch, -1)[:, : self.blocks].astype(jnp.int32) - 1

    def pack(self, numbers: jax.Array) -> jax.Array:
        """uint32[batch, n, 2, 64, 2]. Running the rule twice lets XLA fuse it with each reduction."""
        return jnp.stack([bitmaps.pack(self.visible(numbers, transposed)) for transposed in (False, True)], 2)


def _reserved(grid: _Grid, limit: int | None) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The leaves of a `BlockMask` in shapes that do not depend on the rule's values."""
    room = grid.blocks if limit is None else min(max(limit, 1), grid.blocks)
    kinds = grid.classify()
    is_partial = kinds == FIRST_PARTIAL
    slots = jnp.cumsum(is_partial, 1, dtype=jnp.int32) - 1
    counts = slots[:, -1] + 1
    numbers = jax.vmap(
        lambda slot: jnp.zeros(room, jnp.int32).at[slot].set(lax.iota(jnp.int32, grid.blocks), mode="drop")
    )(jnp.where(is_partial, slots, room))
    strip = min(-(-grid.strip // 4), room)  # Packing makes words of the pairs, where classifying made bytes.

    def pack_strip(index: jax.Array, pool: jax.Array) -> jax.Array:
        start = jnp.minimum(index * strip, room - strip)
        packed = grid.pack(lax.dynamic_slice_in_dim(numbers, start, strip, 1))
        return lax.dynamic_update_slice_in_dim(pool, packed, FIRST_PARTIAL + start, 1)

    # From an iota, since XLA would fold an update of zeros into a constant of the pool's size.
    is_full = lax.broadcasted_iota(jnp.int32, (grid.batch, FIRST_PARTIAL + room, *bitmaps.SHAPE), 1) == FULL
    pool, _ = _core.vary_together((jnp.where(is_full, ~np.uint32(0), np.uint32(0)), numbers))
    pool = lax.fori_loop(jnp.int32(0), -(-jnp.minimum(counts.max(), room) // strip), pack_strip, pool)

    blocks, overflowed = jnp.where(is_partial, FIRST_PARTIAL + slots, kinds), None
    if limit is not None:
        overflowed = counts > min(limit, room)
        # Attention multiplies such a row's results by NaN, which must reach the gradient of every key.
        blocks = jnp.where(overflowed[:, None], FULL, blocks)
    return blocks.reshape(grid.batch, *grid.shape), pool, overflowed


def _compact(grid: _Grid) -> tuple[np.ndarray, np.ndarray, None]:
    """The leaves of a `BlockMask`, in which a batch row holds each distinct bitmap once."""
    with jax.core.eval_context():
        blocks = np.array(jax.jit(grid.classify)())
        partial = [np.flatnonzero(row == FIRST_PARTIAL) for row in blocks]
        pools = [{bitmap.tobytes(): index for index, bitmap in enumerate(EMPTY_AND_FULL)} for _ in blocks]
        most = max(map(len, partial))
        strip, pack = min(-(-grid.strip // 4), max(most, 1)), jax.jit(grid.pack)
        for start in range(0, most, strip):
            numbers = [row[start : start + strip] for row in partial]
            packed = np.asarray(pack(np.stack([np.resize(x, strip) for x in numbers]).astype(np.int32)))
            for row, pool, at, found in zip(blocks, pools, numbers, packed, strict=True):
                row[at] = [pool.setdefault(bitmap.tobytes(), len(pool)) for bitmap in found[: len(at)]]

    # A power of two, so that similar masks have one shape and share a compiled program.
    stored = np.zeros((grid.batch, 1 << (max(map(len, pools)) - 1).bit_length(), *bitmaps.SHAPE), np.uint32)
    for row, pool in zip(stored, pools, strict=True):
        row[: len(pool)] = np.frombuffer(b"".join(pool), np.uint32).reshape(-1, *bitmaps.SHAPE)
    return blocks.reshape(grid.batch, *grid.shape), stored, None
