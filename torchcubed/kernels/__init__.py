"""The recorded graph and the two tiers that evaluate it: tiled eager torch, and Inductor."""
