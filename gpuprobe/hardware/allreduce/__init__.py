"""What an allreduce costs on this host. docs/allreduce.md describes the method."""
