"""All that is particular to vLLM."""
