"""How much memory does loading take at its peak, beyond the quantized model itself?

It replays every allocation and release that torch's allocator makes while the engine loads the model. The
checkpoint's own pages are a read-only file mapping, which the system reclaims at will, and are not counted.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path
from unittest import mock

from common import SMOLLM2, allocations, save

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def measure(model: str, recipe: str) -> dict[str, float]:
    from vllm import LLM
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    load_model, found = BaseModelLoader.load_model, {}

    def profiled(self, *arguments, **keywords):
        changes = allocations(lambda: found.update(model=load_model(self, *arguments, **keywords)))
        mapped = {file.stat().st_size for file in map(Path, self._prepare_weights(model, None, None, True, None)[1])}
        changes = [change for change in changes if abs(change) not in mapped]
        found.update(peak=max(itertools.accumulate(changes)), held=sum(changes))
        return found["model"]

    with mock.patch.object(BaseModelLoader, "load_model", profiled):
        llm = LLM(model, max_model_len=512, quantization="mixedq", hf_overrides={"mixedq": recipe})
    config = llm.llm_engine.vllm_config
    layers = [plan.layer for plan in config.quant_config.build.plans.values() if "layers.0." in plan.layer.name]
    decoder_layer = sum(2 * shard.rows * layer.cols for layer in layers for shard in layer.shards)
    return {
        "quantized_model_mib": round(found["held"] / 2**20, 1),
        "peak_mib": round(found["peak"] / 2**20, 1),
        "one_16_bit_decoder_layer_mib": round(decoder_layer / 2**20, 1),
        "peak_above_the_model_in_layers": round((found["peak"] - found["held"]) / decoder_layer, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--recipe", default="fp8_block")
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty_cache:  # so that autotuning is counted
        os.environ["VLLM_CACHE_ROOT"] = empty_cache
        result = measure(arguments.model, arguments.recipe)
    print(result)
    save(arguments.save, result, model=arguments.model, recipe=arguments.recipe)


if __name__ == "__main__":
    main()
