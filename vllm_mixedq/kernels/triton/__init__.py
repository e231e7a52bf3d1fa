"""Our Triton kernels: one GEMM over a few decoders, and input quantization."""
