"""Reductions, sorting, quantiles, sets and histograms."""

__all__: list[str] = []
