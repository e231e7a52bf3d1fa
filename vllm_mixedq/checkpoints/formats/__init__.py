"""One reader for each checkpoint format."""

from collections.abc import Callable

from vllm_mixedq.checkpoints.formats import floating
from vllm_mixedq.checkpoints.formats.auto_round import AutoRoundReader
from vllm_mixedq.checkpoints.formats.base import BlanketReader, Reader
from vllm_mixedq.checkpoints.formats.compressed_tensors import CompressedTensorsReader
from vllm_mixedq.checkpoints.formats.gptq import AwqReader, GptqReader
from vllm_mixedq.checkpoints.formats.humming import HummingReader
from vllm_mixedq.checkpoints.formats.modelopt import ModelOptReader
from vllm_mixedq.checkpoints.formats.quark import QuarkReader
from vllm_mixedq.checkpoints.kv_cache import read_stored_cache
from vllm_mixedq.checkpoints.storage import StockOnly
from vllm_mixedq.documents.values import Value
from vllm_mixedq.errors import printable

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
    "quark": QuarkReader,
    "w4afp8": floating.read_w4afp8,
    "fbgemm-fp8": floating.read_fbgemm_fp8,
}
# vLLM renames some methods before a plugin sees them.
_ALIASES = {
    "gpt-oss-mxfp4": "mxfp4",
    "deepseek-v4-fp8": "fp8",
    **dict.fromkeys(("autoround", "inc"), "auto-round"),
    **dict.fromkeys(("auto-gptq", "gptq-marlin"), "gptq"),
    **dict.fromkeys(("auto-awq", "awq-marlin"), "awq"),
}


def read_format(config: Value, model_config: Value) -> Reader:
    """Return the reader for a quantization config. `model_config` is the config around it."""
    method = config["quant_method"].word("").replace("_", "-")
    if method.startswith("modelopt") or config["quant_algo"] or config["quantization"]["quant_algo"]:
        method = "modelopt"
    if not method:
        raise config["quant_method"].error(
            f"none is given. mixedq reads {', '.join(READERS)}. Use one of those, or the 16-bit model."
        )
    method = _ALIASES.get(method, method)
    read = READERS.get(method)
    if read is None:
        name = printable(config["quant_method"].word()[:40])
        return BlanketReader(config, StockOnly(name, "mixedq has no reader for that format"))
    reader = read(config, model_config)
    reader.method, reader.cache = method, read_stored_cache(config, method)
    return reader
