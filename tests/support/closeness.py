"""A comparison with two bounds, since one number for a whole matrix can hide a bad tile."""

import torch


def assert_within_rounding(actual, expected):
    """`expected` is exact. `actual` may differ by its own dtype's rounding, and by float32 summation."""
    unit = max(torch.finfo(actual.dtype).eps, 1e-5)
    expected = expected.double()
    gap, size = (actual.double() - expected).abs(), expected.square().mean().sqrt()
    assert actual.shape == expected.shape
    assert gap.square().mean().sqrt() <= 0.5 * unit * size
    assert (gap <= unit * (0.5 * expected.abs() + size)).all()
