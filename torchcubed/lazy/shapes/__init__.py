"""Indexing, and the functions that rearrange an array."""

__all__: list[str] = []
