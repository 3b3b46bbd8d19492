"""Kimi Delta Attention. `api` checks a call, `primitives` differentiates, `cuda` or `portable` runs."""
