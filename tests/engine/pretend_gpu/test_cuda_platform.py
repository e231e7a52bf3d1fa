"""The plugin under vLLM's CUDA platform, as each generation of GPU, with fake tensors."""

from pathlib import Path

import pytest

from tests.support.nested import check_on_pretend_gpu

HERE = Path(__file__).parent
FOR_EVERY_SM = sorted(HERE.glob("*_on_pretend_gpu.py"))
# vLLM treats SM86 as it does SM80.
SMS = (80, 89, 90, 100, *(pytest.param(sm, marks=pytest.mark.exhaustive) for sm in (75, 120)))


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("file", FOR_EVERY_SM, ids=lambda file: file.stem.removesuffix("_on_pretend_gpu"))
@pytest.mark.parametrize("sm", SMS)
def test_as_each_generation(sm, file):
    check_on_pretend_gpu(sm, file, together_with=FOR_EVERY_SM)


def test_a_failure_in_a_file_is_reported_as_that_files(tmp_path):
    files = {name: tmp_path / f"{name}.py" for name in ("sound", "failing", "skipped")}
    for name, body in zip(files, ("pass", "assert 1 == 2", "pytest.skip('not this card')"), strict=True):
        files[name].write_text(f"import pytest\ndef test_it():\n    {body}\n")
    check_on_pretend_gpu(90, files["sound"], files.values())
    with pytest.raises(pytest.fail.Exception, match=r"(?s)1 tests of failing\.py fail as SM90.*1 == 2"):
        check_on_pretend_gpu(90, files["failing"], files.values())
    with pytest.raises(pytest.skip.Exception, match="not this card"):
        check_on_pretend_gpu(90, files["skipped"], files.values())
