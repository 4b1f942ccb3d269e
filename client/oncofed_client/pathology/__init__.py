"""Whole-slide images and patches: from their files to labelled tiles and heat maps."""
