"""Reductions and scans by group."""

__all__: list[str] = []
