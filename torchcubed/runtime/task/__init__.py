"""What one task does: its reads, its evaluation and its writes."""
