"""`--speedup`, and the default menu's slow schemes. No test here times anything."""

import pytest
import torch

from tests.support.models import write_model
from vllm_mixedq import MixedqError, explain, plan
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.expert_case import GroupedCase
from vllm_mixedq.kernels.autotune.table import TimingTable
from vllm_mixedq.kernels.autotune.timing import Timing
from vllm_mixedq.kernels.autotune.trial import Trial
from vllm_mixedq.planner.search import local_times, speed
from vllm_mixedq.schemes import kernel_costs, roofline
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.targets import CPU

ON_A100 = {"target": "sm80", "strategy": "snr", "recipe": {"autotune": "check"}}
HERE = {"target": "cpu", "strategy": "snr"}
DENSE_SHAPES = ((256, 128), (128, 128), (512, 128), (128, 256))


@pytest.fixture
def free_launches(monkeypatch):
    """A launch would be all of the time of these small layers."""
    monkeypatch.setattr(roofline, "_LAUNCH_MICROSECONDS", 0.0)


@pytest.fixture
def slow_3_bits(free_launches, monkeypatch):
    monkeypatch.setitem(kernel_costs._HUMMING_INSTRUCTIONS, "int3", 12.0)


@pytest.fixture
def save_time(tmp_path, monkeypatch):
    """Return a function that saves one token's time in an empty table. Every 16-bit GEMM takes 100 us."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(speed, "detect_target", lambda: CPU)
    monkeypatch.setattr(local_times.LocalTimes, "_measure_16_bit", lambda self, rows, cols: 100.0)

    def save(name, shape, microseconds, *, has_bias=False, experts=None):
        weight, (rows, cols) = parse_weight(name), shape
        sizes = {"rows": rows, "cols": cols, "block": weight.block}
        case = GemmCase(weight=weight, input=None, target=CPU, dtype=torch.bfloat16, has_bias=has_bias, **sizes)
        trial = Trial("passed", "", "", {1: Timing(microseconds, 0)})
        TimingTable(torch.device("cpu")).add(GroupedCase(case, *experts) if experts else case, OwnKernel("cpu"), trial)

    return save


def test_a_speedup_for_another_machine_is_the_estimate_that_explain_gives(dense, free_launches):
    result = plan(dense, speedup=2, **ON_A100)
    assert 2 <= result.speedup < 2.05 and result.measured_share == 0
    assert "all of it estimated" in result.text and "(estimate for A100 80GB)" in result.text
    explained = explain(dense, result.recipe, target="sm80")
    assert explained.estimated_decode_speedup == pytest.approx(result.speedup, abs=0.01)


def test_a_speedup_goes_by_instructions_as_well_as_bytes(dense, slow_3_bits):
    assert plan(dense, speedup=2, menu="int4_g64", **ON_A100).speedup > 2
    with pytest.raises(MixedqError, match="estimates for the times that were not measured, the nearest is"):
        plan(dense, speedup=2, menu="int3_g64", **ON_A100)


def test_a_default_menu_leaves_out_slow_schemes_and_says_so(dense, slow_3_bits):
    result = plan(dense, bits=4.4, **ON_A100)
    assert not any(scheme.startswith("int3") for scheme in result.schemes.values())
    (warning,) = result.warnings
    assert "int3_g128, int3_g128_zp, int3_g32_zp, int3_g64_zp" in warning and "int4" not in warning
    assert "by the estimate for A100 80GB; --menu can name them" in warning


def test_a_menu_that_the_user_gives_is_kept_with_a_warning(dense, slow_3_bits):
    result = plan(dense, bits=4.4, menu="int3_g64,int6_g64", **ON_A100)
    assert "int3_g64" in result.schemes.values()
    (warning,) = result.warnings
    assert "int3_g64 on humming takes" in warning


def test_a_budget_that_needs_slow_schemes_gets_them(dense, slow_3_bits):
    result = plan(dense, bits=3.6, **ON_A100)
    assert result.bits <= 3.6
    assert "--bits 3.6 needs schemes" in result.warnings[0] and "a wider scheme would be faster" in result.warnings[1]
    with pytest.raises(MixedqError, match=r"the nearest is --bits 2\.12"):
        plan(dense, bits=2, **ON_A100)


def test_tied_experts_lose_the_same_schemes(sparse, free_launches, monkeypatch):
    found = speed.SlowdownFinder._slowdown

    def only_in_down(self, workload):
        return found(self, workload) if workload.is_down else None

    monkeypatch.setitem(kernel_costs._HUMMING_INSTRUCTIONS, "int3", 12.0)
    monkeypatch.setattr(speed.SlowdownFinder, "_slowdown", only_in_down)
    candidates = plan(sparse, bits=5, portable=True, **ON_A100)._problem.candidates
    with_3_bits = {unit for unit, listed in candidates.items() if any(c.label.startswith("int3") for c in listed)}
    assert with_3_bits and not any("experts" in unit for unit in with_3_bits)


def test_speed_comes_from_the_timing_table(dense, save_time):
    # The smaller scheme is the slower one here, and one shape was never timed.
    for name, microseconds in (("int4_g32", 90.0), ("int8_g32", 20.0)):
        for shape in DENSE_SHAPES[:3]:
            save_time(name, shape, microseconds)
    result = plan(dense, speedup=3.8, menu="int4_g32,int8_g32,int3_g32,none", **HERE)
    assert set(result.schemes.values()) == {"int8_g32", "none"}
    assert result.speedup == pytest.approx(1300 / 340)
    assert result.measured_share == pytest.approx(280 / 340)
    assert "82% of the time measured and the rest estimated" in result.text


def test_a_layer_with_a_bias_is_timed_as_the_engine_times_it(save_time, tmp_path):
    model = write_model(tmp_path / "model", "qwen3", num_hidden_layers=1, attention_bias=True)
    # Qwen3 gives QKV and the output projection their biases, and the MLP has none.
    for shape, has_bias in zip(DENSE_SHAPES, (True, True, False, False), strict=True):
        save_time("int4_g32", shape, 25.0, has_bias=has_bias)
    assert plan(model, speedup=2, menu="int4_g32", **HERE).measured_share == 1


def test_explain_reports_what_was_measured_and_warns_by_it(sparse, save_time):
    (down, *_) = (one for one in explain(sparse, "int4_g64", target="cpu").layers if "experts.down" in one.name)
    assert down.speed.decode.is_estimate
    save_time("int4_g64", down.speed.shape, 90.0, experts=(4, 2, True))
    save_time("int8_g64", down.speed.shape, 30.0, experts=(4, 2, True))
    explained = explain(sparse, "int4_g64", target="cpu")
    (found,) = (one.speed for one in explained.layers if one.name == down.name)
    assert (found.decode.microseconds, found.decode.is_estimate, found.prefill.is_estimate) == (90, False, True)
    (warning,) = explained.warnings
    assert warning.endswith("int4_g64 takes 3.0x the decode time of int8_g64 (measured), so use `weight: int8_g64`.")
