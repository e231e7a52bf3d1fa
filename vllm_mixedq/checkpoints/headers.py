"""What a checkpoint holds, from its safetensors headers alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from vllm_mixedq.checkpoints import roles
from vllm_mixedq.errors import CheckpointError, printable, quoted
from vllm_mixedq.utils.formatting import cause_of

_GIT_LFS_START = b"version "
_DTYPE_BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 16),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0", "I8", "U8", "BOOL"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}
_FETCH_AGAIN = "Download or copy the file again."


class TensorInfo(NamedTuple):
    """A tensor's entry in a header. `dtype` is spelled as safetensors spells it."""

    dtype: str
    shape: tuple[int, ...]
    file: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _DTYPE_BITS.get(self.dtype, 8) // 8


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
        """Return a module's tensors by their names within it, or None if it has none.

        Stacked experts have no module: their tensors are `experts.down_proj`, `experts.down_proj_scale` and so on.
        """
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
    """Return the files' tensors, and check that they include those of `weight_map`, the index file's table."""
    tensors: dict[str, TensorInfo] = {}
    for path in files:
        tensors |= _read_header(path)
    index = TensorIndex(tensors)
    for name, file in (weight_map or {}).items():
        # Some tools keep the 16-bit model's index, with a tied head in it and the old names of quantized weights.
        module = name.rpartition(".")[0]
        if name not in tensors and module not in index and not roles.is_head(module):
            raise CheckpointError(
                f"{printable(file)} lacks the tensor {quoted(name)}, which the index file puts there. "
                "The files come from different versions of the checkpoint: download them all again."
            )
    return index


def _read_header(path: Path) -> dict[str, TensorInfo]:
    name = printable(str(path))
    try:
        # safetensors reports every file that it cannot open as missing, and a pointer as a header that is too large.
        with path.open("rb") as file:
            if file.read(len(_GIT_LFS_START)) == _GIT_LFS_START:
                raise CheckpointError(f"{name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        # With "numpy", safetensors imports no torch. No tensor is read, so its type need not be one that numpy has.
        with safe_open(path, framework="numpy") as opened:
            slices = {tensor: opened.get_slice(tensor) for tensor in opened.offset_keys()}
            return {
                tensor: TensorInfo(dtype=one.get_dtype(), shape=tuple(one.get_shape()), file=path.name)
                for tensor, one in slices.items()
            }
    except OSError as failure:
        raise CheckpointError(f"cannot read {name}: {cause_of(failure)}. {_FETCH_AGAIN}") from None
    except SafetensorError as failure:
        raise CheckpointError(
            f"{name} is truncated or damaged, or is not a safetensors file ({cause_of(failure)}). {_FETCH_AGAIN}"
        ) from None
