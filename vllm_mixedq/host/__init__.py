"""The platform plugin that runs vLLM with no accelerator.

vLLM imports this module for every user of the environment, so it imports nothing heavy.
"""

from vllm_mixedq.host.activation import detect

__all__ = ["detect"]
