"""Synthetic patients, as DICOM. They exercise the product and say nothing about real ones."""
