"""Rounding with error feedback, against the statistics of a layer's inputs and of its output gradients."""
