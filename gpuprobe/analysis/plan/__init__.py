"""A ranked list of changes that leads to a rate, or as near to it as they can."""
