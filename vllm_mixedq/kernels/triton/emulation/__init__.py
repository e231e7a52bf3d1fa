"""Runs the Triton kernels on a CPU, in Triton's interpreter."""
