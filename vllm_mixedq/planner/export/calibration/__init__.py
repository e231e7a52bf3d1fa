"""Calibration on text: GPTQ, and static scales for activations and the KV cache."""
