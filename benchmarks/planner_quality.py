"""How much does a planned model lose? KL from the base model at three sizes, and on three kinds of text.

Every figure is kept in --work as it is measured, so a run that is stopped resumes, and several can share the rows.
"""

import argparse
import hashlib
import json
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from common import SMOLLM2, figure, print_row, save

from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.export.run import quantize
from vllm_mixedq.planner.model import forward, sizes
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.search.run import plan
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.targets import CPU
from vllm_mixedq.utils.output import atomic_write

ROWS = {
    "rtn": "round to nearest, the rival's menu",
    "clip": "clip, the default menu",
    "gptq": "GPTQ",
    "own": "GPTQ on the model's own text",
    "rival": "the rival's plan, round to nearest",
}
RIVAL_MENU = "int3_g64,int4_g64,int5_g64,int6_g64,int8_channel"
# Calibration text, and so the rounding, can be of one kind and the held-out text of another.
BITS_ON_EVERY_KIND = 5.0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=SMOLLM2)
    add("--calibration", type=Path, required=True, help="prose to calibrate on")
    add("--prose", type=Path, required=True, help="held-out prose")
    add("--code", type=Path, help="held-out source code")
    add("--chat", type=Path, help="held-out chats, as JSON Lines")
    add("--rival", type=Path, help="another planner's choice at 5 bits: a JSON object from layer names to schemes")
    add("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    add("--bits", nargs="+", type=float, default=[4.25, 5.0, 6.0])
    add("--gptq-menu", help="by default the planner's own")
    add("--calibration-shape", nargs=2, type=int, default=[64, 256], metavar=("WINDOWS", "LENGTH"))
    add("--held-out-shape", nargs=2, type=int, default=[16, 512], help="for prose; code and chat get half as many")
    add("--work", type=Path, required=True, help="a folder for checkpoints and partial results")
    add("--save", type=Path, help="write the results here as JSON, and a plot beside it")
    return parser.parse_args()


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.texts = {kind: path for kind in ("prose", "code", "chat") if (path := getattr(options, kind))}
        settings = [options.model, options.gptq_menu, options.calibration_shape, options.held_out_shape]
        self.folder = options.work / digest(json.dumps(settings).encode() + options.calibration.read_bytes())
        self.folder.mkdir(parents=True, exist_ok=True)
        self.base = Model(options.model)

    def result(self, row: str, bits: float, kind: str) -> dict[str, Any] | None:
        """Measure it if its row was asked for. Otherwise return it only if an earlier run did."""
        sources = [self.texts[kind], *[self.options.rival] * (row == "rival")]
        path = self.folder / f"{row}-{bits}-{kind}-{digest(b''.join(map(Path.read_bytes, sources)))}.json"
        if not path.exists() and row in self.options.rows:
            model, facts = self.quantized(row, bits)
            kls = self.kl_by_sample(model, kind)
            facts |= {"bits": sizes.bits_per_weight(model, model.plans), "kl": statistics.mean(kls)}
            facts["kl_se"] = statistics.stdev(kls) / len(kls) ** 0.5
            rounded = {key: round(value, 5) for key, value in facts.items()}
            path.write_text(json.dumps({"row": row, "budget": bits, "text": kind, **rounded}))
        return json.loads(path.read_text()) if path.exists() else None

    def quantized(self, row: str, bits: float) -> tuple[Model, dict[str, float]]:
        options, facts = self.options, {}
        source, data = options.model, None if row == "own" else options.calibration
        is_gptq = row in ("gptq", "own")
        if row == "rival":
            schemes = json.loads(options.rival.read_text())
            rules = {f"+:{re.escape(name)}$": {"weight": own.replace("bf16", "none")} for name, own in schemes.items()}
            recipe: Any = {"weight": "none", "dynamic": rules}
        else:
            menu = options.gptq_menu if is_gptq else RIVAL_MENU if row == "rtn" else None
            found = plan(source, bits=bits, menu=menu, rounding="gptq" if is_gptq else row, data=data, target="cpu")
            recipe, facts["predicted_kl"] = found.recipe, found.predicted_kl
        if is_gptq:
            source, seconds = self.folder / f"{row}-{bits}", self.folder / f"{row}-{bits}.seconds"
            if not seconds.exists():
                start, (windows, length) = time.process_time(), options.calibration_shape
                settings = {"data": data, "windows": windows, "length": length, "force": True}
                quantize(options.model, recipe, source, rounding="gptq", target="cpu", **settings)
                seconds.write_text(str(round(time.process_time() - start)))
            recipe, facts["quantize_cpu_seconds"] = "stored", int(seconds.read_text())
        model = Model(source)
        model.plans = model.resolve(model.resolver(load_recipe(recipe), CPU))
        return model, facts

    @torch.no_grad()
    def kl_by_sample(self, model: Model, kind: str) -> list[float]:
        """As `mixedq eval` does, but the base model runs once for each text."""
        count, length = self.options.held_out_shape
        count = count if kind == "prose" else max(2, count // 2)
        tokens = load_samples(self.base, self.texts[kind], SampleSize(count, length))
        path = self.folder / f"base-{digest(tokens.numpy().tobytes())}.pt"
        if not path.exists():
            with atomic_write(path) as partial:
                torch.save(forward.last_hidden_states(self.base, tokens, "Running the base model"), partial)
        hidden, kls = forward.last_hidden_states(model, tokens, "Running the quantized model"), []
        with self.base.loaded(None), model.loaded(None):
            for base_sample, sample in zip(torch.load(path), hidden, strict=True):
                total = 0.0
                for run in forward.position_slices(model, length - 1):
                    log_p = forward.log_probabilities(self.base, base_sample[run])
                    log_q = forward.log_probabilities(model, sample[run])
                    total += log_q.neg_().add_(log_p).mul_(log_p.exp_()).sum().item()
                kls.append(total / (length - 1))
        return kls


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def draw(results: list[dict[str, Any]], path: Path | None) -> None:
    pyplot = figure(path)
    if pyplot is None:
        return
    _, (by_size, by_kind) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
    kinds = list(dict.fromkeys(result["text"] for result in results))
    for number, (row, label) in enumerate(ROWS.items()):
        own, style = [result for result in results if result["row"] == row], {"color": f"C{number}", "label": label}
        if prose := sorted((r["bits"], r["kl"], r["kl_se"]) for r in own if r["text"] == "prose"):
            by_size.errorbar(*zip(*prose, strict=True), marker="o", **style)
        if own and row in ("own", "rival"):
            places = [kinds.index(r["text"]) + (0.2 if row == "own" else -0.2) for r in own]
            by_kind.bar(places, [r["kl"] for r in own], 0.4, yerr=[r["kl_se"] for r in own], **style)
    by_size.set(xlabel="bits a weight", ylabel="KL from the base model", yscale="log", title="Held-out prose")
    by_kind.set(xticks=range(len(kinds)), xticklabels=kinds, title=f"{BITS_ON_EVERY_KIND} bits, on each kind of text")
    by_size.legend(fontsize="small")
    pyplot.savefig(path, dpi=90)


def main() -> None:
    options = parse_options()
    study = Study(options)
    wanted = [(row, bits, "prose") for row in ("rtn", "clip", "gptq") for bits in options.bits]
    compared = ("own", "rival") if options.rival else ("own",)
    wanted += [(row, BITS_ON_EVERY_KIND, kind) for row in compared for kind in study.texts]
    results = []
    for cell in wanted:
        if result := study.result(*cell):
            print_row(result)
            results.append(result)
    shapes = {"calibration_shape": options.calibration_shape, "held_out_shape": options.held_out_shape}
    save(options.save, results, model=options.model, gptq_menu=options.gptq_menu, **shapes)
    draw(results, options.save and options.save.with_suffix(".png"))


if __name__ == "__main__":
    main()
