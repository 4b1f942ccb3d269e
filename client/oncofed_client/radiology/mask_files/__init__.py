"""The masks that a site gives: DICOM SEG and RTSTRUCT readers, and checks for every format."""
