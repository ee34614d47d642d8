"""Code that puts work of its own on a GPU."""
