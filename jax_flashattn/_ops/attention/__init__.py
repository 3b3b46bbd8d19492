"""Attention: the public functions, their primitives, the kernel calls and the portable path."""
