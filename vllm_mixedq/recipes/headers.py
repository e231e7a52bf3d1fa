"""What a checkpoint holds, from its safetensors headers alone."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vllm_mixedq.errors import CheckpointError, printable, quoted

MAX_HEADER_BYTES = 100 << 20
"""The safetensors format's own limit."""

_DTYPE_BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 16),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0", "I8", "U8", "BOOL"), 8),
    "F4": 4,
}
_FETCH_AGAIN = "Download or copy the file again."


class TensorInfo(NamedTuple):
    """`dtype` is spelled as safetensors spells it."""

    dtype: str
    shape: tuple[int, ...]
    file: str = ""


class TensorIndex:
    """A checkpoint's tensors, grouped by the module that they belong to."""

    def __init__(self, tensors: Mapping[str, TensorInfo] | None = None) -> None:
        modules: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for name, info in (tensors or {}).items():
            module, _, leaf = name.rpartition(".")
            modules[module][leaf] = info
        self.modules = dict(modules)

    def __bool__(self) -> bool:
        return bool(self.modules)

    def __contains__(self, module: object) -> bool:
        return module in self.modules

    def tensors_of(self, module: str) -> dict[str, TensorInfo] | None:
        """Stacked experts have no module: their tensors are `experts.down_proj`, `experts.down_proj_scale`..."""
        if module in self.modules:
            return self.modules[module]
        parent, _, projection = module.rpartition(".")
        siblings = self.modules.get(parent, {})
        endings = {leaf: leaf[len(projection) :] for leaf in siblings if f"{leaf}_".startswith(f"{projection}_")}
        return {_leaf_of_stack(ending): siblings[leaf] for leaf, ending in endings.items()} or None


def _leaf_of_stack(ending: str) -> str:
    if ending.startswith(("_weight", "_input", "_bias")):
        return ending[1:]
    return {"_blocks": "weight", "_scales": "weight_scale"}.get(ending, f"weight{ending}")


def read_headers(files: Iterable[Path], weight_map: Mapping[str, str] | None = None) -> TensorIndex:
    """Index the files, and check that each holds what `weight_map`, the index file's table, says."""
    tensors: dict[str, TensorInfo] = {}
    for path in files:
        tensors |= _read_header(path)
    for name, file in (weight_map or {}).items():
        if name not in tensors:
            raise CheckpointError(
                f"{printable(file)} lacks the tensor {quoted(name)}, which the index file puts there. "
                "The files come from different versions of the checkpoint: download them all again."
            )
    return TensorIndex(tensors)


def _span(tensor: str, entry: dict[str, Any]) -> tuple[int, int, str, str, tuple[int, ...]]:
    begin, end = map(int, entry["data_offsets"])
    return end, begin, tensor, str(entry["dtype"]), tuple(map(int, entry["shape"]))


def _read_header(path: Path) -> dict[str, TensorInfo]:
    name = printable(str(path))
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise CheckpointError(f"{name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
            header_size = int.from_bytes(start, "little")
            if header_size > min(MAX_HEADER_BYTES, file_size - 8):
                raise CheckpointError(f"{name} is truncated, or is not a safetensors file. {_FETCH_AGAIN}")
            raw = file.read(header_size)
    except OSError as failure:
        raise CheckpointError(f"cannot read {name}: {failure.strerror}. {_FETCH_AGAIN}") from None
    try:
        header = json.loads(raw)
        header.pop("__metadata__", None)
        spans = sorted(_span(tensor, entry) for tensor, entry in header.items())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
        raise CheckpointError(f"{name} has a damaged safetensors header. {_FETCH_AGAIN}") from None
    for end, begin, tensor, dtype, shape in spans:
        if end > file_size - 8 - header_size:
            raise CheckpointError(f"{name} is truncated: it ends inside the tensor {quoted(tensor)}. {_FETCH_AGAIN}")
        if dtype in _DTYPE_BITS and math.prod(shape) * _DTYPE_BITS[dtype] != 8 * (end - begin):
            raise CheckpointError(
                f"{name}: the tensor {quoted(tensor)} takes {end - begin} bytes, which does not fit "
                f"{dtype} {list(shape)}. {_FETCH_AGAIN}"
            )
    return {tensor: TensorInfo(dtype, shape, path.name) for _, _, tensor, dtype, shape in spans}
