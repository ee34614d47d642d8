"""A stand-in for the CUDA driver and CUPTI; see standin.h."""
