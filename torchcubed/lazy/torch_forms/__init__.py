"""The lazy forms of torch's functions, layers and methods, with torch's arguments and dtypes.

Each module has a table by torch's names. A form returns NotImplemented for what it cannot do.
"""
