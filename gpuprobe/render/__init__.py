"""One file for each output. Renderers lay out what the analysis computed."""
