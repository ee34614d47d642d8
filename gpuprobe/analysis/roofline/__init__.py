"""How far each operator is from the memory roofline."""
