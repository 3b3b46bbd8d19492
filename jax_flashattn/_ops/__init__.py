"""The operators, one package each: `api`, `operands`, `primitives`, `cuda` and `portable`."""
