"""Products, linear algebra, Fourier transforms and generalised ufuncs."""

__all__: list[str] = []
