"""A whole federation on one machine, made of the production server and site processes."""
