"""One reader for each checkpoint format."""

from collections.abc import Callable

from vllm_mixedq.errors import quoted
from vllm_mixedq.recipes.formats import floating
from vllm_mixedq.recipes.formats.auto_round import AutoRoundReader
from vllm_mixedq.recipes.formats.base import Reader
from vllm_mixedq.recipes.formats.compressed_tensors import CompressedTensorsReader
from vllm_mixedq.recipes.formats.gptq import AwqReader, GptqReader
from vllm_mixedq.recipes.formats.humming import HummingReader
from vllm_mixedq.recipes.formats.modelopt import ModelOptReader
from vllm_mixedq.recipes.values import Value

READERS: dict[str, Callable[[Value, Value], Reader]] = {
    "fp8": floating.read_fp8,
    "compressed-tensors": CompressedTensorsReader,
    "gptq": GptqReader,
    "awq": AwqReader,
    "modelopt": ModelOptReader,
    "auto-round": AutoRoundReader,
    "mxfp4": floating.read_mxfp4,
    "mxfp8": floating.read_mxfp8,
    "humming": HummingReader,
}
# vLLM renames some methods before a plugin sees them.
_ALIASES = {"gpt-oss-mxfp4": "mxfp4", "deepseek-v4-fp8": "fp8", "autoround": "auto-round"}


def read_format(config: Value, model_config: Value) -> Reader:
    """Take a quantization config and the model's config, and return the format's reader."""
    method = config["quant_method"].word("").replace("_", "-")
    if method.startswith("modelopt") or config["quant_algo"] or config["quantization"]["quant_algo"]:
        method = "modelopt"
    reader = READERS.get(_ALIASES.get(method, method))
    if reader is None:
        problem = f"the format {quoted(config['quant_method'].text())} is not supported" if method else "none is given"
        raise config["quant_method"].error(
            f"{problem}. mixedq reads {', '.join(READERS)}. Use one of those, or the 16-bit model."
        )
    return reader(config, model_config)
