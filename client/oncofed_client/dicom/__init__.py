"""DICOM as a PACS exports it: files to frames, frames to series, a series to a volume."""
