"""The web page on which the coordinator watches a study."""
