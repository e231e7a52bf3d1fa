"""Autotuning, and vLLM's kernels as candidates, inside the real engine."""

from unittest import mock

import pytest
import torch
from vllm.config.utils import hash_factors

from tests.support.engines import prompt_logprobs
from tests.support.mixedq import CHECKPOINTS, built_layers, serve
from tests.support.models import random_token_ids
from tests.support.planted import Planted
from vllm_mixedq import explain
from vllm_mixedq.engine.kernels import selector
from vllm_mixedq.engine.kernels.selector import KernelSelector
from vllm_mixedq.kernels.autotune import runner
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.selection import Selection
from vllm_mixedq.kernels.autotune.timing import Stopwatch
from vllm_mixedq.kernels.autotune.trial import TrialJob
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.schema import FP8_CHANNEL, FP8_TOKEN
from vllm_mixedq.schemes.targets import gpu

TOKENS = random_token_ids(24)
CASE = GemmCase(
    weight=FP8_CHANNEL, input=FP8_TOKEN, target=gpu(90), dtype=torch.bfloat16, rows=96, cols=160, block=(1, 160)
)


@pytest.fixture(autouse=True)
def empty_table(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))


def kernels_of(llm):
    return {layer[3] for layer in built_layers(llm)} - {"unquantized"}


def winning(choice):
    return mock.patch.object(selector, "select", lambda cases, *_: Selection(dict.fromkeys(cases, choice)))


def torch_kernel():
    """The one kernel of vLLM's that runs on any CPU."""
    from vllm.model_executor.kernels import linear

    from vllm_mixedq.engine.kernels.stock.linear import StockKernel

    kernel_class = getattr(linear, "ChannelWiseTorchFp8LinearKernel", None)  # as vLLM 0.36 renamed it
    return StockKernel("scaled_mm", kernel_class=kernel_class or linear.ChannelWiseTorchFP8ScaledMMLinearKernel)


@pytest.mark.slow
def test_the_engine_starts_past_kernels_that_are_wrong_crash_and_hang(qwen, log, monkeypatch):
    with serve(qwen) as llm:
        expected = prompt_logprobs(llm, TOKENS)
    usual = KernelSelector.candidates

    def with_planted(chooser, *request):
        chooser.isolate = True
        return [*map(Planted, ("wrong_scale", "crashes", "hangs")), *usual(chooser, *request)]

    monkeypatch.setattr(KernelSelector, "candidates", with_planted)
    monkeypatch.setattr(runner, "HANG_SECONDS", 5)
    with serve(qwen) as llm:
        assert kernels_of(llm) == {"cpu"}
        assert torch.equal(prompt_logprobs(llm, TOKENS), expected)
    dropped = {record for record in log.records if "is dropped" in record.message}
    assert sorted(record.message.split()[1] for record in dropped) == ["crashes", "hangs", "wrong_scale"]


def test_with_every_kernel_dropped_the_reference_serves_unless_one_was_pinned(qwen, log, monkeypatch):
    monkeypatch.setattr(KernelSelector, "candidates", lambda *_: [Planted("nan")])
    with serve(qwen) as llm:
        assert kernels_of(llm) == {"reference"}
    assert "model.layers.0.self_attn.qkv_proj and 7 more layers run on the reference kernel" in log.text
    with pytest.raises(ValueError, match="the pinned kernel 'cpu' failed its check"), serve(qwen, {"kernel": "cpu"}):
        pass


def test_a_disabled_kernel_is_not_used(qwen, log, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "MarlinLinearKernel,cpu")
    with serve(qwen) as llm:
        assert kernels_of(llm) == {"reference"}
    assert "kernel cpu: VLLM_DISABLED_KERNELS lists it" in log.text


@pytest.mark.parametrize("weight", ["fp8_block", "fp8_tensor", "mxfp8"])
def test_all_autotuning_is_over_before_the_first_weight_is_read(qwen, weight):
    with mock.patch.object(selector, "select", wraps=selector.select) as select, serve(qwen, weight):
        assert [len(call.args[0]) for call in select.call_args_list] == [4]


@pytest.mark.parametrize(
    ("checkpoint", "load_format"),
    [("gptq_int4", "auto"), ("gptq_int4", "dummy"), (None, "auto")],
    ids=["float16 scales", "dummy float16 scales", "bias"],
)
def test_autotuning_foresees_the_bias_and_the_scales_that_are_served(llama, checkpoint, load_format):
    def held(model):
        layers = [layer for layer in model.modules() if getattr(getattr(layer, "quant_method", None), "parts", None)]
        return {(one.bias is not None, one.quant_method.parts[0].unpack().scales.dtype) for one in layers}

    with (
        mock.patch.object(selector, "select", wraps=selector.select) as select,
        serve(CHECKPOINTS / checkpoint if checkpoint else llama, load_format=load_format) as llm,
    ):
        (served,) = llm.apply_model(held)
        assert kernels_of(llm) == {"cpu"}
    (call,) = select.call_args_list
    autotuned = {(case.has_bias, case.sample_weight(torch.device("cpu")).scales.dtype) for case in call.args[0]}
    assert autotuned == served == {(False, torch.float16) if checkpoint else (True, torch.float32)}


def test_autotune_check_times_nothing_and_is_another_recipe(qwen, log):
    recipe = {"autotune": "check"}
    with mock.patch.object(Stopwatch, "time") as time, serve(qwen, recipe) as llm:
        assert (kernels_of(llm), time.call_count) == ({"cpu"}, 0)
    assert "reference kernel" not in log.text
    assert (
        load_recipe(recipe).fingerprint()
        != load_recipe({"autotune": "time"}).fingerprint()
        == load_recipe(None).fingerprint()
    )
    with pytest.raises(ValueError, match=r"time.*check"):
        load_recipe({"autotune": "off"})


def test_explain_shows_what_was_measured_and_labels_the_rest(qwen):
    def times(**arguments):
        return [layer.decode_time for layer in explain(qwen, **arguments).layers if layer.weight != "none"]

    assert set(times()) == {None}
    with serve(qwen):
        pass
    assert all(time.endswith(" us") for time in times())
    assert all("(estimate from " in time for time in times(tp=2))
    assert set(times(target="sm90")) == {None}


def test_another_choice_of_kernels_is_another_compile_cache_key(qwen):
    keys = []
    for kernel in ("cpu", "reference", "cpu"):
        with winning(DispatchTable.only(OwnKernel(kernel))), serve(qwen) as llm:
            keys.append(hash_factors(llm.llm_engine.vllm_config.compile_factors()))
    assert keys[0] == keys[2] != keys[1]


@pytest.mark.slow
@pytest.mark.parametrize("alone", [True, False], ids=["alone", "dispatched"])
def test_one_of_vllms_kernels_runs_a_layer(llama, alone):
    recipe = {"weight": "fp8_channel", "target": "sm90"}
    with serve(llama, recipe | {"kernel": "reference"}, dtype="float16") as llm:
        expected = [prompt_logprobs(llm, TOKENS[:length]) for length in (8, 24)]
    stock = torch_kernel()
    choice = DispatchTable.only(stock) if alone else DispatchTable(((8, OwnKernel("reference")), (0, stock)))
    compiled = {"mode": 3, "backend": "eager"}
    with winning(choice), serve(llama, recipe, dtype="float16", compilation_config=compiled) as llm:
        short, long = (prompt_logprobs(llm, TOKENS[:length]) for length in (8, 24))
    assert (short - expected[0]).abs().mean() < 0.03
    assert 0 < (long - expected[1]).abs().mean() < 0.03


@pytest.mark.slow
def test_that_bound_fails_a_kernel_whose_scales_are_5_percent_off(llama):
    recipe, scaled_mm = {"weight": "fp8_channel", "target": "sm90"}, torch._scaled_mm
    with serve(llama, recipe | {"kernel": "reference"}, dtype="float16") as llm:
        expected = prompt_logprobs(llm, TOKENS)
    with (
        winning(DispatchTable.only(torch_kernel())),
        serve(llama, recipe, dtype="float16") as llm,
        mock.patch.object(torch, "_scaled_mm", lambda *operands, **options: 1.05 * scaled_mm(*operands, **options)),
    ):
        assert (prompt_logprobs(llm, TOKENS) - expected).abs().mean() > 0.03


@pytest.mark.slow
def test_vllms_kernel_passes_a_trial_on_our_layout():
    ((_, trial),) = runner.run_isolated([TrialJob(CASE, torch_kernel(), (1, 16))], torch.device("cpu"))
    assert (trial.verdict, trial.detail, trial.layout, list(trial.timings)) == ("passed", "", "plain", [1, 16])


def test_a_kernel_that_rewrites_the_weight_in_place_never_shares_it():
    stock = torch_kernel()

    def repack(kernel, layer):
        layer.weight.data.view(torch.uint8).bitwise_xor_(0x80)

    with mock.patch.object(stock.kernel_class, "process_weights_after_loading", repack):
        assert stock.prepare(CASE, CASE.sample_weight(torch.device("cpu"))).layout == stock.name
