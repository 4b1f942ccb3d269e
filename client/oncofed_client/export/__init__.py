"""From a PACS export and a sheet of labels to a draft manifest."""
