"""Picks each layer's kernel, from ours and vLLM's."""
