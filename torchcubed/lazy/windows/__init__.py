"""Scans, rolling windows, padding, differences, interpolation and overlaps."""

__all__: list[str] = []
