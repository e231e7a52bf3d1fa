"""The race, and vLLM's kernels as candidates, inside the real engine."""

from unittest import mock

import pytest
import torch
from vllm.config.utils import hash_factors

from tests.support.engines import prompt_logprobs
from tests.support.mixedq import built_layers, serve
from tests.support.models import random_token_ids
from tests.support.planted import Planted
from vllm_mixedq import explain
from vllm_mixedq.engine import kernel_choice
from vllm_mixedq.engine.kernel_choice import KernelChooser
from vllm_mixedq.kernels.race import runner
from vllm_mixedq.kernels.race.candidates import OwnKernel
from vllm_mixedq.kernels.race.case import Case
from vllm_mixedq.kernels.race.choice import Choice
from vllm_mixedq.kernels.race.selection import Selection
from vllm_mixedq.kernels.race.trial import Job
from vllm_mixedq.schemes.schema import FP8_CHANNEL, FP8_TOKEN
from vllm_mixedq.schemes.targets import gpu

TOKENS = random_token_ids(24)
CASE = Case(FP8_CHANNEL, FP8_TOKEN, gpu(90), torch.bfloat16, 96, 160, (1, 160))


@pytest.fixture(autouse=True)
def empty_table(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))


def kernels_of(llm):
    return {layer[3] for layer in built_layers(llm)} - {"unquantized"}


def winning(choice):
    return mock.patch.object(kernel_choice, "select", lambda cases, *_: Selection(dict.fromkeys(cases, choice)))


def torch_kernel():
    """The one kernel of vLLM's that runs on any CPU."""
    from vllm.model_executor.kernels.linear import ChannelWiseTorchFP8ScaledMMLinearKernel

    from vllm_mixedq.engine.stock.adapter import StockKernel

    return StockKernel("scaled_mm", kernel_class=ChannelWiseTorchFP8ScaledMMLinearKernel)


def test_the_engine_starts_past_kernels_that_are_wrong_crash_and_hang(qwen, log, monkeypatch):
    with serve(qwen) as llm:
        expected = prompt_logprobs(llm, TOKENS)
    usual = KernelChooser.candidates

    def with_planted(chooser, *request):
        chooser.isolate = True
        return [*map(Planted, ("wrong_scale", "crashes", "hangs")), *usual(chooser, *request)]

    monkeypatch.setattr(KernelChooser, "candidates", with_planted)
    monkeypatch.setattr(runner, "HANG_SECONDS", 5)
    with serve(qwen) as llm:
        assert kernels_of(llm) == {"cpu"}
        assert torch.equal(prompt_logprobs(llm, TOKENS), expected)
    dropped = {record for record in log.records if "is dropped" in record.message}
    assert sorted(record.message.split()[1] for record in dropped) == ["crashes", "hangs", "wrong_scale"]


def test_with_every_kernel_dropped_the_reference_serves_unless_one_was_pinned(qwen, monkeypatch):
    monkeypatch.setattr(KernelChooser, "candidates", lambda *_: [Planted("nan")])
    with serve(qwen) as llm:
        assert kernels_of(llm) == {"reference"}
    with pytest.raises(ValueError, match="the pinned kernel 'cpu' failed its check"), serve(qwen, {"kernel": "cpu"}):
        pass


def test_a_disabled_kernel_is_not_used(qwen, log, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "MarlinLinearKernel,cpu")
    with serve(qwen) as llm:
        assert kernels_of(llm) == {"reference"}
    assert "kernel cpu: VLLM_DISABLED_KERNELS lists it" in log.text


@pytest.mark.parametrize("weight", ["fp8_block", "fp8_tensor", "mxfp8"])
def test_every_race_is_over_before_the_first_weight_is_read(qwen, weight):
    with mock.patch.object(kernel_choice, "select", wraps=kernel_choice.select) as select, serve(qwen, weight):
        assert [len(call.args[0]) for call in select.call_args_list] == [4]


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
        with winning(Choice.only(OwnKernel(kernel))), serve(qwen) as llm:
            keys.append(hash_factors(llm.llm_engine.vllm_config.compile_factors()))
    assert keys[0] == keys[2] != keys[1]


@pytest.mark.parametrize("alone", [True, False], ids=["alone", "taking turns"])
def test_one_of_vllms_kernels_runs_a_layer(llama, alone):
    recipe = {"weight": "fp8_channel", "target": "sm90"}
    with serve(llama, recipe | {"kernel": "reference"}, dtype="float16") as llm:
        expected = [prompt_logprobs(llm, TOKENS[:length]) for length in (8, 24)]
    stock = torch_kernel()
    choice = Choice.only(stock) if alone else Choice(((8, OwnKernel("reference")), (0, stock)))
    compiled = {"mode": 3, "backend": "eager"}
    with winning(choice), serve(llama, recipe, dtype="float16", compilation_config=compiled) as llm:
        short, long = (prompt_logprobs(llm, TOKENS[:length]) for length in (8, 24))
    assert (short - expected[0]).abs().mean() < 0.03
    assert 0 < (long - expected[1]).abs().mean() < 0.03


def test_vllms_kernel_passes_a_trial_on_our_layout():
    ((_, trial),) = runner.run_isolated([Job(CASE, torch_kernel(), (1, 16))], torch.device("cpu"))
    assert (trial.verdict, trial.detail, trial.layout, list(trial.timings)) == ("passed", "", "plain", [1, 16])


def test_a_kernel_that_rewrites_the_weight_in_place_never_takes_turns():
    stock = torch_kernel()

    def repack(kernel, layer):
        layer.weight.data.view(torch.uint8).bitwise_xor_(0x80)

    with mock.patch.object(stock.kernel_class, "process_weights_after_loading", repack):
        assert stock.prepare(CASE, CASE.sample_weight(torch.device("cpu"))).layout == stock.name
