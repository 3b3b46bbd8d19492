"""The batches on which `autotune` times paged attention."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._core import Arrays


def samples(arrays: Mapping[str, Any], **_: Any) -> list[Arrays]:
    """Full tables. The tokens are shared evenly, and then all but one a sequence go to the first."""
    tokens, (pages, page_size, _dim) = arrays["query"].shape[-3], arrays["key_pages"].shape[-3:]
    count, width = arrays["page_table"].shape[-2:]
    full = {
        "page_table": np.arange(count * width).reshape(count, width) % pages,
        "lengths": np.full(count, width * page_size),
        "window": np.asarray(width * page_size),
    }
    even = np.arange(count + 1) * tokens // count
    mixed = np.append(0, np.maximum(np.arange(tokens - count + 1, tokens + 1), 0))
    return [
        {
            name: jnp.broadcast_to(x.astype(np.int32), arrays[name].shape)
            for name, x in {**full, "query_starts": starts}.items()
            if name in arrays
        }
        for starts in ((even, mixed) if "query_starts" in arrays else (even,))
    ]
