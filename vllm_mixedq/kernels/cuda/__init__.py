"""The CUDA kernels in `csrc/cuda`, for FP8, integer and FP4 weights."""
