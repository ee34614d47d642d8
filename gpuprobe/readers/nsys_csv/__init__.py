"""The CSVs and tables of `nsys stats`."""
