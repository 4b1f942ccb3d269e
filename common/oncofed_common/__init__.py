"""What the hospitals and the coordinator must agree on."""
