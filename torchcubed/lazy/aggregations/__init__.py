"""The one table of statistics, which reductions, groups, windows and scans all use."""
