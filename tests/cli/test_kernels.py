"""`mixedq tune` and `mixedq doctor`."""

from unittest import mock

import pytest

from tests.support.mixedq import serve
from tests.support.models import write_model
from tests.support.planted import Planted
from vllm_mixedq.kernels.autotune.trial import Bench


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return write_model(tmp_path / "model")


def test_after_tuning_the_engine_has_nothing_left_to_try(mixedq, model):
    code, out, _ = mixedq("tune", model)
    assert code == 0 and "fp8_block 512x128 with input none" in out
    assert "\n0 new trials" in mixedq("tune", model)[1]
    with mock.patch.object(Bench, "run") as trial, serve(model):
        assert trial.call_count == 0


def test_tuning_that_cannot_be_saved_is_an_error(mixedq, model, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/mixedq").touch()
    code, _, error = mixedq("tune", model)
    assert code == 2 and "could not be saved" in error


@pytest.mark.slow
def test_doctor_checks_every_kernel_and_names_a_bad_one(mixedq):
    from vllm_mixedq.engine.tools.doctor import Doctor

    usual = Doctor._candidate_jobs

    def with_a_bad_kernel(doctor):
        jobs = list(usual(doctor))
        return [*jobs, jobs[0]._replace(candidate=Planted("raises"))]

    with mock.patch.object(Doctor, "_candidate_jobs", with_a_bad_kernel):
        code, out, _ = mixedq("doctor")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert code == 1
    assert {"cpu (portable) 26 of 26", "triton 18 of 18", "raises 0 of 1", "vLLM platform HostPlatform"} <= set(rows)
    assert [row for row in rows if " on " in row] == [
        "RAISED: raises on fp8_block 512x1024 with input none: RuntimeError: no kernel image is available"
    ]
