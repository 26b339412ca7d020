"""Consecutive layers of a model as one operation, which stores nothing between them."""
