"""Turns a checkpoint's tensors into each rank's quantized weights."""
