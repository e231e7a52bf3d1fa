"""Writes `stored/` and `seen.json`. They were made once, by commit 93c9288 on vLLM 0.35, and are not made again:

    mkdir release && git archive 93c9288 | tar -x -C release && cp -r tests/released release/tests
    cd release && python setup.py build_ext --inplace && PYTHONPATH=. python tests/released/record.py

The model has seeded random weights. It is kept because a scores file fits only the bytes that were scored.
"""

import contextlib
import json
import os
import random
import shutil
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401
import vllm_mixedq
from tests.released import program
from tests.support.engines import start_engine
from tests.support.models import write_model

HERE = Path(__file__).parent.resolve()


def write_stored_files():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    write_model("model", "qwen3", tie_word_embeddings=True, **sizes)
    Path("text.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=400)) + "\n")
    budget = f"--bits 6.5 --menu {program.MENU} --target sm80"
    program.mixedq(f"plan model {budget} {program.TEXT_FLAGS} --scores scores.json -o recipe.yaml")
    program.mixedq("quantize model --recipe recipe.yaml -o export")
    vllm_mixedq.evaluate("model", "recipe.yaml", target="sm80", windows=2, length=16)


def run_in_a_copy(step, *arguments):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(HERE / "stored", folder, dirs_exist_ok=True)
        os.environ["VLLM_CACHE_ROOT"] = f"{folder}/cache"
        return step(*arguments)


if __name__ == "__main__":
    shutil.rmtree(HERE / "stored", ignore_errors=True)
    (HERE / "stored").mkdir()
    os.environ["VLLM_CACHE_ROOT"] = str(HERE / "stored/cache")
    with contextlib.chdir(HERE / "stored"):
        write_stored_files()
    seen = {step.__name__: run_in_a_copy(step) for step in program.QUICK_STEPS + program.SLOW_STEPS}
    seen["serving"] = run_in_a_copy(program.serving, start_engine)
    lines = (f"{json.dumps(name)}: {json.dumps(value, default=str)}" for name, value in seen.items())
    (HERE / "seen.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
