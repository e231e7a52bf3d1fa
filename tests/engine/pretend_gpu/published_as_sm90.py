"""The most used architectures, in their published formats, load and run. `test_handover.py` runs this file."""

# ruff: noqa: E402
import pytest

from tests.support.pretend_gpu import pretend

pretend(90)

from tests.support.pretend_engine import pretend_autotune
from tests.support.pretend_models import TOKENS, engine_config, loaded, logits_of
from tests.support.published import ARCHITECTURES, write_config
from vllm_mixedq.engine.whole_model import why_model_needs_stock

CASES = [(name, number) for name, (_, _, formats) in ARCHITECTURES.items() for number in range(len(formats))]
# These read their layers' tensors, or test their methods' classes.
UNUSUAL = [name for name in ARCHITECTURES if name.startswith(("Qwen3_5Moe", "DeepseekV32", "DeepseekV4", "GptOss"))]
UNUSUAL += ["KimiLinearForCausalLM", "NemotronHForCausalLM"]


@pytest.fixture(scope="module", autouse=True)
def autotune():
    with pretend_autotune():
        yield


def run(config):
    with loaded(config) as model:
        assert logits_of(config, model).shape == (TOKENS, config.model_config.get_vocab_size())


@pytest.mark.parametrize(("name", "number"), CASES)
def test_as_published(tmp_path, name, number):
    config = engine_config(write_config(tmp_path, name, ARCHITECTURES[name][2][number]))
    run(config)
    if why_model_needs_stock(config.model_config):
        assert config.model_config.quantization != "mixedq"
    else:
        kernels = {shard.kernel for plan in config.quant_config.build.plans.values() for shard in plan.shards}
        assert kernels - {"unquantized"} and not kernels & {"triton", "cuda", "reference"}


@pytest.mark.parametrize("is_quantized", [True, False])
@pytest.mark.parametrize("name", UNUSUAL)
def test_with_a_recipe(tmp_path, name, is_quantized):
    folder = write_config(tmp_path, name, ARCHITECTURES[name][2][0] if is_quantized else None)
    config = engine_config(folder, {"weight": "fp8_channel"})
    run(config)
    assert "fp8_channel" in {plan.shards[0].scheme_names[1] for plan in config.quant_config.build.plans.values()}
