"""`oncofed compare`: the federation beside its baselines, on the same splits."""
