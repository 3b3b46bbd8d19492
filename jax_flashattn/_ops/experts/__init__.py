"""The expert layer. `api` checks a call, `sorting` moves its rows, and `layer` multiplies them."""
