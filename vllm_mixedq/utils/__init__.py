"""Plumbing that any package may use. Nothing here imports torch."""
