"""Attention over a cache of pages, and the writing of those pages."""
