"""The changes to Cubed."""
