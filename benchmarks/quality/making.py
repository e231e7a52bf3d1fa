"""Make a row's checkpoint or recipe with its tool's own commands."""

import argparse
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.model.layerwise import Model

from .rows import MODELOPT_MENU, Row
from .steps import Step, write_record

ROOT = Path(__file__).parents[2]
RIVALS = Path(__file__).parent / "rivals"


def use_fast_float32() -> None:
    """Multiply with oneDNN, which is twice as fast on AMD's CPUs, unless that would drop bits, as on AMX and GPUs."""
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    values = torch.linspace(1, 2, 512 * 512, device=device).view(512, 512)
    torch.set_float32_matmul_precision("medium")
    if not torch.equal(values @ torch.eye(512, device=device), values):
        torch.set_float32_matmul_precision("highest")


_MIXEDQ = "from vllm_mixedq.cli.main import main; main()"
_SCRIPT = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


def _python(executable: str | Path, code: str, *, is_sped_up: bool) -> list[str]:
    """Return the command for a line of Python. Others' tools are given the faster matmul, so that times compare."""
    is_fast = is_sped_up and torch.get_float32_matmul_precision() == "medium"
    return [str(executable), "-c", "import torch; torch.set_float32_matmul_precision('medium'); " * is_fast + code]


class Maker:
    """Knows the steps of each row. Everything that they write is in `--work`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work = options, options.work

    def model_of(self, row: Row) -> str:
        return self.options.moe_model if row.is_moe else self.options.model

    def missing_flag(self, row: Row) -> str | None:
        """Return a flag that the row needs and that was not given."""
        own = {"mixedq": [], "release": ["release"], "modelopt": ["modelopt"], "llama_cpp": ["rivals_python", "llama"]}
        missing = [name for name in own.get(row.tool, ["rivals_python"]) if getattr(self.options, name) is None]
        return f"--{missing[0].replace('_', '-')}" if missing else None

    def make(self, row: Row) -> dict[str, Any]:
        """Run what the row still lacks, and return its facts. `checkpoint` or `recipe` names the result."""
        if row.tool == "modelopt":
            return self._convert_assignment(row)
        is_rival = row.tool not in ("mixedq", "release")
        steps = self._rival_steps(row) if is_rival else self._mixedq_steps(row)
        for step in steps.values():
            step.finish()
        facts: dict[str, Any] = {"cpu_seconds": {name: step.seconds_alone() for name, step in steps.items()}}
        if is_rival:
            facts |= json.loads((self.work / row.name / "rival.json").read_text())
        else:
            facts["predicted_kl"] = _predicted_kl(steps["plan"].output)
        return facts | ({"recipe": steps["plan"].output.name} if row.flags is None else {"checkpoint": row.name})

    def forget(self, row: Row) -> None:
        """Delete a row's outputs and records. The caches of scores and generated text stay."""
        shutil.rmtree(self.work / row.name, ignore_errors=True)
        for suffix in (".step.json", ".yaml", ".yaml.step.json", ".made.json", ".judged.json"):
            (self.work / f"{row.name}{suffix}").unlink(missing_ok=True)

    def _mixedq_steps(self, row: Row) -> dict[str, Step]:
        is_release, model = row.tool == "release", self.model_of(row)
        recipe, checkpoint = self.work / f"{row.name}.yaml", self.work / row.name
        program = _python(sys.executable, _MIXEDQ, is_sped_up=is_release)
        data = ["--data", str(self.options.calibration)] * (row.text != "own") + ["--blend"] * (row.text == "blend")
        rounding = ["--rounding", "rtn", "--menu", MODELOPT_MENU] if row.flags is None else ["--rounding", "gptq"]
        # Rows that could share nothing get caches of their own, so that none is charged for another's.
        cache = self.work / "-".join(["cache", row.tool, "moe" if row.is_moe else "dense", row.text, rounding[1]])
        place: dict[str, Any] = {
            "folder": self.options.release if is_release else ROOT,
            "cache": cache,
            "resumes": True,
        }
        command = [*program, "plan", model, "--bits", str(row.budget), *rounding, "--target", "cpu", *data]
        command += ["--no-measure"] * (not is_release) + self._sizes()
        steps = {"plan": Step(recipe, [*command, "-o", str(recipe)], **place)}
        if row.flags is not None:
            command = [*program, "quantize", model, "--recipe", str(recipe), *rounding, *data, *row.flags]
            steps["quantize"] = Step(checkpoint, [*command, *self._sizes(), "-o", str(checkpoint)], **place)
        return steps

    def _sizes(self) -> list[str]:
        if (shape := self.options.calibration_shape) is None:
            return []
        return ["--num-calibration-samples", str(shape[0]), "--max-seq-length", str(shape[1])]

    def _rival_steps(self, row: Row) -> dict[str, Step]:
        options, base, samples = self.options, Model(self.model_of(row)), self.work / "samples.json"
        if not samples.exists():
            size = SampleSize(*options.calibration_shape or (128, 256))
            write_record(samples, load_samples(base, options.calibration, size).tolist())

        def step(output: Path, *flags: object) -> Step:
            words = map(str, [RIVALS / f"{row.tool}.py", base.files.folder, samples, output, *flags])
            return Step(output, [*_python(options.rivals_python, _SCRIPT, is_sped_up=True), *words], RIVALS)

        checkpoint, flags = self.work / row.name, row.flags or ()
        if row.tool == "llama_cpp":
            prepared, programs = self.work / "imatrix", ("--programs", options.llama)
            quantize = step(checkpoint, *programs, *flags, "--prepared", prepared)
            return {"plan": step(prepared, *programs), "quantize": quantize}
        if row.tool == "autoround":
            flags += ("--batch-size", str(options.autoround_batch_size))
        return {"quantize": step(checkpoint, *flags)}

    def _convert_assignment(self, row: Row) -> dict[str, Any]:
        schemes = json.loads(Path(self.options.modelopt.format(bits=row.budget)).read_text())
        rules = {f"+:{re.escape(name)}$": {"weight": own.replace("bf16", "none")} for name, own in schemes.items()}
        write_record(self.work / f"{row.name}.yaml", {"weight": "none", "dynamic": rules})
        return {"cpu_seconds": {}, "recipe": f"{row.name}.yaml"}


def _predicted_kl(recipe: Path) -> float:
    if not (found := re.search(r"^# predicted KL[^:\n]*: (\d[\d.e-]*\d)", recipe.read_text(), re.MULTILINE)):
        raise SystemExit(f"{recipe} does not state a predicted KL. Make its row again, with --again.")
    return float(found[1])
