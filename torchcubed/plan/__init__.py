"""From Cubed's operations to the steps that run."""
