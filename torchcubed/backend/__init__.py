"""Everything that knows Cubed."""
