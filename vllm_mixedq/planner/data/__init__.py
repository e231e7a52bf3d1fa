"""Calibration samples, from files or from the model itself."""
