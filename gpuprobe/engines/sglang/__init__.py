"""All that is particular to SGLang."""
