"""`quantize` goes on from where it was stopped, and writes the same bytes."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.mixedq import edited_copy
from tests.support.popular import write_popular
from vllm_mixedq import quantize
from vllm_mixedq.planner.export import layers, writer
from vllm_mixedq.planner.export.folder import resume
from vllm_mixedq.planner.scoring.gradients import GradientSweep

RECIPE = {"weight": "int4_g32", "rounding": "gptq"}
KILLED_IN_LAYER_1 = """
import os, signal, sys
from vllm_mixedq import quantize
from vllm_mixedq.planner.export.folder import resume
save, saved = resume.save_file, []
def save_and_die(*arguments):
    saved.append(save(*arguments))
    if len(saved) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
resume.save_file = save_and_die
quantize(sys.argv[1], "int4_g32", sys.argv[2], rounding="gptq", data=sys.argv[3], windows=4, length=32, fold=True)
"""


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def export(text):
    def run_once(source, folder, recipe=RECIPE, **options):
        said = []
        quantize(source, recipe, folder, **{"data": text, "windows": 4, "length": 32} | options, say=said.append)
        return "\n".join(said)

    return run_once


@pytest.fixture
def layers_written(monkeypatch):
    """Lists each layer as it is written. Set `.stop_at` to press Ctrl-C, once, after that layer's work."""

    class Layers(list):
        stop_at = "never"

    written, add = Layers(), writer.CheckpointWriter.add

    def counted(self, layer_idx, done):
        add(self, layer_idx, done)
        written.append(layer_idx)
        if layer_idx == written.stop_at:
            written.stop_at = "never"
            raise KeyboardInterrupt

    monkeypatch.setattr(writer.CheckpointWriter, "add", counted)
    return written


def stopped(export, layers_written, layer_idx, *arguments, **options):
    layers_written.stop_at = layer_idx
    with pytest.raises(KeyboardInterrupt):
        export(*arguments, **options)
    layers_written.clear()


@pytest.mark.parametrize(
    ("name", "stop_at", "left"),
    [("gemma4", 3, [3, None]), ("glm_moe_dsa", 1, [1, None]), ("deepseek_v3", None, [None])],
)
def test_a_resumed_run_writes_the_same_bytes(tmp_path, export, layers_written, name, stop_at, left):
    source = write_popular(tmp_path / "source", name)
    export(source, tmp_path / "whole", fold=True)
    stopped(export, layers_written, stop_at, source, tmp_path / "out", fold=True)
    assert not (tmp_path / "out").exists()
    assert "resuming" in export(source, tmp_path / "out", fold=True)
    assert layers_written == left and contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source", "whole"]


@pytest.mark.parametrize("change", ["recipe", "samples", "weights", "part", "record"])
def test_work_for_other_inputs_or_damaged_work_is_not_used(dense, tmp_path, export, layers_written, change):
    source, options = Path(shutil.copytree(dense, tmp_path / "source")), {}
    stopped(export, layers_written, 2, source, tmp_path / "out")
    if change == "recipe":
        options = {"recipe": RECIPE | {"weight": "int5_g32"}}
    elif change == "samples":
        options = {"windows": 3}
    elif change == "weights":
        shutil.rmtree(source)
        edited_copy(dense, source, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][99, 99].mul_(2))
    else:
        path = next(tmp_path.rglob("1.partial" if change == "part" else "progress.pt"))
        path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    assert "starting again" in export(source, tmp_path / "out", **options)
    assert layers_written == [0, 1, 2, None]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_gradients_are_found_again_only_if_they_are_damaged(dense, tmp_path, export, layers_written, is_damaged):
    export(dense, tmp_path / "whole")
    stopped(export, layers_written, 1, dense, tmp_path / "out")
    if is_damaged:
        path = next(tmp_path.rglob("gradients-2.pt"))
        path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    with mock.patch.object(GradientSweep, "backward", autospec=True, side_effect=GradientSweep.backward) as backward:
        export(dense, tmp_path / "out")
    assert backward.call_count == is_damaged and contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_failure_among_the_last_steps_loses_no_layer(dense, tmp_path, export, layers_written, monkeypatch):
    monkeypatch.setattr(resume, "SHARD_BYTES", 200_000)
    export(dense, tmp_path / "whole")
    unlink = Path.unlink

    def interrupted(path, **options):
        if path.name == "2.partial":
            raise KeyboardInterrupt
        unlink(path, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "unlink", interrupted)
        export(dense, tmp_path / "out")
    layers_written.clear()
    export(dense, tmp_path / "out")
    assert layers_written == [] and contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_progress_moves_within_a_layer(dense, tmp_path, export, monkeypatch):
    steps, progress_bar = [], layers.progress_bar

    def watched(*arguments, **options):
        bar = progress_bar(*arguments, **options)
        bar.update = lambda count: steps.append(count / bar.total)
        return bar

    monkeypatch.setattr(layers, "progress_bar", watched)
    export(dense, tmp_path / "out")
    assert len(steps) == 3 * 4 and sum(steps) == pytest.approx(1)


@pytest.mark.slow
def test_a_killed_run_leaves_no_model_and_is_resumed(dense, text, tmp_path, export, layers_written):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_LAYER_1, dense, tmp_path / "out", text])
    assert killed.returncode == -signal.SIGKILL and not (tmp_path / "out").exists()
    assert not list(tmp_path.rglob("config.json"))
    export(dense, tmp_path / "out", "int4_g32", rounding="gptq", fold=True)
    assert layers_written == [1, 2, None] and list(tmp_path.iterdir()) == [tmp_path / "out"]
    export(dense, tmp_path / "whole", "int4_g32", rounding="gptq", fold=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
