"""Cubed's versions and private names."""
