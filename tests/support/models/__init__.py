"""Made-up transformers: their kernels, files, steps, plans and pages."""
