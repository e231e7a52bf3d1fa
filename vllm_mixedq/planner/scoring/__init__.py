"""Estimates each layer's sensitivity to each scheme."""
