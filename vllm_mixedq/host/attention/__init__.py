"""Attention and the KV cache on the host platform."""
