"""Local training with patient-level DP-SGD."""
