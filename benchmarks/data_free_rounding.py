"""What do `rtn`, `clip` and `mse` lose, and what do they cost? Every decoder linear gets one scheme.

KL is measured on evenly spaced windows of each text, and on Python's own `argparse.py`. It is for small dense models.
"""

import argparse
import time
from pathlib import Path
from typing import get_args

import torch
from common import SMOLLM2, print_row, save
from torch import Tensor
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.schema import Rounding


def windows_of(path: Path, tokenizer: PreTrainedTokenizerBase, count: int, length: int) -> Tensor:
    ids = torch.tensor(tokenizer(path.read_text(), verbose=False).input_ids)
    if len(ids) < count * length:
        raise SystemExit(f"{path} has {len(ids)} tokens, and {count * length} are needed. Use a smaller --shape.")
    return ids[: len(ids) // count * count].view(count, -1)[:, :length]


def log_p(model: PreTrainedModel, window: Tensor) -> Tensor:
    return model(window[None]).logits[0].log_softmax(-1)


def kl_by_window(model: PreTrainedModel, windows: Tensor, base: list[Tensor]) -> Tensor:
    pairs = zip(windows, base, strict=True)
    return torch.stack([kl_div(log_p(model, window), p, reduction="batchmean", log_target=True) for window, p in pairs])


def round_weights(originals: dict[Tensor, Tensor], scheme: str, rounding: Rounding) -> dict[str, float]:
    """Overwrite each weight with its original, rounded. Return the relative squared error and the CPU time."""
    error = energy = seconds = 0.0
    for weight, original in originals.items():
        start = time.process_time()
        quantized = quantize(original, parse_weight(scheme), rounding)
        seconds += time.process_time() - start
        weight.copy_(dequantize(quantized))
        error += float((weight - original).square().sum())
        energy += float(original.square().sum())
    return {"squared_error": float(f"{error / energy:.4g}"), "cpu_seconds": round(seconds, 1)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--prose", type=Path, required=True)
    parser.add_argument("--schemes", nargs="+", default=["nvfp4", "int6_g64", "int4_g64_zp", "int3_g64"])
    parser.add_argument("--shape", type=int, nargs=2, default=[4, 256], metavar=("WINDOWS", "TOKENS"))
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    torch.set_float32_matmul_precision("medium")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    paths = {"prose": options.prose, "code": Path(argparse.__file__)}
    texts = {kind: windows_of(path, tokenizer, *options.shape) for kind, path in paths.items()}
    base = {kind: [log_p(model, window) for window in windows] for kind, windows in texts.items()}
    linears = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.Linear))
    originals = {module.weight: module.weight.clone() for module in linears}
    rows = []
    for scheme in options.schemes:
        kls = {}
        for rounding in get_args(Rounding):
            row = {"scheme": scheme, "rounding": rounding} | round_weights(originals, scheme, rounding)
            for kind, windows in texts.items():
                kls[rounding, kind] = kl = kl_by_window(model, windows, base[kind])
                row[f"{kind}_kl"] = float(f"{kl.mean():.4g}")
                if rounding == "mse":
                    clipped = kls["clip", kind]
                    ratio = kl.mean() / clipped.mean()
                    standard_error = (kl - ratio * clipped).std() / len(kl) ** 0.5 / clipped.mean()
                    row[f"{kind}_over_clip"] = [round(float(ratio), 3), round(float(standard_error), 3)]
            print_row(row)
            rows.append(row)
    save(options.save, rows, model=options.model, shape=options.shape, threads=torch.get_num_threads())


if __name__ == "__main__":
    main()
