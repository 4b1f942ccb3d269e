"""Finding the organ. Each method takes a scan on a coarse RAS grid and returns a mask on it."""
