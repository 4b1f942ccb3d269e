"""The site process and its folder."""
