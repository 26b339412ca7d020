"""Running torch functions and modules on chunks."""
