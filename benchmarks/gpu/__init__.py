"""The parts of `gpu_report.py`, and the baselines that the GPU benchmarks share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD_FOLDER = ROOT / "build/gpu-report"
"""Holds what can be made again: the CUDA library, and the unpacked baselines."""
