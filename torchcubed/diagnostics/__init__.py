"""What a computation did, and what it would do."""
