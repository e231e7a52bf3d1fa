"""A draft runs the target's recipe, and leaves the target's logprobs as they were."""

import pytest

from tests.support.architectures import FP8_CHANNEL, HALF_TOLERANCE, round_to_fp8
from tests.support.batches import generate_batch, mean_error
from tests.support.drafts import accepted_share, write_eagle, write_mtp
from tests.support.mixedq import serve
from tests.support.models import load_reference

IGNORED = ["o_proj"]


def quantized_in_draft(worker):
    modules = worker.get_draft_model().named_modules()
    return {
        name.rpartition(".")[2]
        for name, module in modules
        if getattr(getattr(module, "quant_method", None), "parts", None)
    }


@pytest.mark.parametrize("method", ["mtp", "eagle"])
def test_a_draft_gets_the_recipe_and_changes_no_logprob(tmp_path, method):
    speculation = {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":
        target = write_mtp(tmp_path)
    else:
        target, draft, _ = write_eagle(tmp_path)
        speculation |= {"model": draft, "quantization": "mixedq"}
    arguments = {"speculative_config": speculation, "dtype": "float16", "disable_log_stats": False}
    with serve(target, FP8_CHANNEL | {"ignore": IGNORED}, **arguments) as llm:
        outputs = generate_batch(llm, [3, 10, 20], max_tokens=40, temperature=0)
        (quantized,), share = llm.collective_rpc(quantized_in_draft), accepted_share(llm)
    assert {"gate_up_proj", "down_proj"} <= quantized and "o_proj" not in quantized
    assert 0.05 < share < 0.95
    assert mean_error(outputs, round_to_fp8(load_reference(target), IGNORED)) < HALF_TOLERANCE
    assert mean_error(outputs, load_reference(target)) > 2 * HALF_TOLERANCE
