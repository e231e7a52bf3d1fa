"""vLLM's own kernels, as candidates beside ours."""
