"""The export's verdicts on stock vLLM, held to stock's own loaders on a pretend GPU."""

from pathlib import Path

import pytest

from tests.support.nested import check_on_pretend_gpu


@pytest.mark.slow
def test_the_rules_are_stock_vllms_own():
    check_on_pretend_gpu(90, Path(__file__).with_name("stock_on_pretend_gpu.py"))
