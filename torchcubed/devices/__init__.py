"""Naming devices, what each can do, and moving data between them."""
