"""Each file format, read as a `Table`."""
