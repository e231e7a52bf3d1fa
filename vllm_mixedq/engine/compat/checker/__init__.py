"""Checks our use of vLLM against the source of any release."""
