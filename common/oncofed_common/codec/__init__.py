"""Compression of updates: a mask shared by all sites, 8 bits, and error feedback."""
