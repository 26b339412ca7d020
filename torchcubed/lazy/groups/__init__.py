"""Reductions and scans by group. Users reach them through flox: see `hooks/flox.py`."""

__all__: list[str] = []
