"""Two runs side by side: paths, answers, time and settings, and the gate that judges them."""
