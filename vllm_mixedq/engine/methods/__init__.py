"""The quantization methods that vLLM's layers are given."""
