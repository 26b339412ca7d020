"""Creation, dtypes and elementwise functions."""

__all__: list[str] = []
