"""NumPy's rules, written once for chunks and for lazy arrays.

A rule either looks only at shapes and dtypes, or takes the namespace `xp` that does its arithmetic:
`torchcubed.array_api` or `torchcubed.lazy`. Callers convert the operands to their own arrays first.
"""
