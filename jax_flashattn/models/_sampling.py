"""From logits to the next token."""

import dataclasses
import numbers
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

# XLA flushes a smaller float32 to 0.
_TINY = float(np.finfo(np.float32).tiny)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """A pytree, in which another temperature or `top_p` needs no new program. With no key it is greedy."""

    key: jax.Array | None = None
    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def checked(cls, temperature: float, key: jax.Array | None, top_k: Any, top_p: Any) -> Self:
        if not temperature >= 0:
            raise ValueError(f"temperature is {temperature}; expected at least 0.")
        if top_k is not None and not (isinstance(top_k, numbers.Integral) and int(top_k) >= 1):
            raise ValueError(f"top_k is {top_k!r}; expected None or an integer of at least 1.")
        if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
            raise ValueError(f"top_p is {top_p!r}; expected None or a number above 0 and at most 1.")
        if not temperature:
            return cls()
        if key is None:
            raise ValueError(f"key is None; expected a random key, since temperature is {temperature}.")
        return cls(
            key,
            min(max(float(temperature), _TINY), 1 / _TINY),
            None if top_p in (None, 1) else max(float(top_p), _TINY),
            None if top_k is None else int(top_k),
        )

    def __call__(self, logits: jax.Array, step: jax.Array | int) -> jax.Array:
        """float32[B, V] -> int32[B], which is -1 where the logits give no distribution."""
        token = jax.lax.argmax(logits, 1, jnp.int32)  # A NaN counts as the largest.
        peak = jnp.take_along_axis(logits, token[:, None], 1)
        if self.key is not None:
            # With the largest logit at 0, a small temperature overflows only the others, and to -inf.
            logits -= peak
            tempered = jnp.where(logits < self._least_kept(logits), -jnp.inf, logits / self.temperature)
            token = jax.random.categorical(jax.random.fold_in(self.key, step), tempered).astype(jnp.int32)
        return jnp.where(jnp.isfinite(peak[:, 0]), token, -1)

    def _least_kept(self, logits: jax.Array) -> jax.Array | float:
        """The smallest logit of each row that may be drawn, [B, 1]. Tokens that tie with it stay too."""
        if self.top_k is not None and self.top_k < logits.shape[1]:
            largest = jax.lax.top_k(logits, self.top_k)[0]
        elif self.top_p is not None:
            largest = jnp.sort(logits, stable=False)[:, ::-1]
        else:
            return -np.inf
        if self.top_p is None:
            return largest[:, -1:]
        reached = jnp.cumsum(jax.nn.softmax(largest / self.temperature), axis=1)
        last = (reached[:, :-1] < self.top_p).sum(1, keepdims=True)
        return jnp.take_along_axis(largest, last, 1)
