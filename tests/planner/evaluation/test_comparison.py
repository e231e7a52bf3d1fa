import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.support.mixedq import as_fp8_checkpoint, fp8_rounded, reference_with
from tests.support.models import load_reference, write_model
from vllm_mixedq import compare, evaluate
from vllm_mixedq.errors import printable
from vllm_mixedq.planner.data.prompts import held_out_kind
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.data.tokens import load_tokenizer
from vllm_mixedq.planner.evaluation import divergence
from vllm_mixedq.planner.evaluation.results import paired_ratio
from vllm_mixedq.planner.model.layerwise import Model

SIZES = {"windows": 3, "length": 24, "target": "sm80"}
FLAGS = ["--windows", 3, "--length", 24, "--target", "sm80"]


@torch.no_grad()
def kl_of_fp8(folder, tokens):
    """Each position's KL under fp8_channel, computed without the package."""
    weights = {name[:-7]: w for name, w in load_file(f"{folder}/model.safetensors").items() if "_proj." in name}
    rounded = reference_with(folder, {name: fp8_rounded(w, 1, w.shape[1]) for name, w in weights.items()})
    log_p, log_q = (model(tokens).logits[:, :-1].log_softmax(-1) for model in (load_reference(folder), rounded))
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def test_rows_equal_single_evaluations_and_share_one_pass_of_the_base(dense, text):
    recipes = ["int3_g32", "fp8_channel", "int4_g128"]
    with mock.patch.object(divergence, "last_hidden_states", wraps=divergence.last_hidden_states) as passes:
        rows = compare(dense, recipes[:2], data=text, **SIZES).rows
        assert passes.call_count == 1 + 3
        alone = [evaluate(dense, recipe, data=text, **SIZES) for recipe in recipes]
        assert passes.call_count == 4 + 3 * 2
    assert [row.name for row in rows] == ["int3_g32", "fp8_channel", "int4_g128 (baseline)"]
    assert [(row.kl_windows, row.bits) for row in rows] == [(one.kl_windows, one.bits) for one in alone]
    assert [row.ratio for row in rows] == [None, *(pytest.approx(one.kl / alone[0].kl) for one in alone[1:])]


def test_the_paired_error_is_the_spread_of_the_ratio_over_repeated_draws():
    generator = torch.Generator().manual_seed(0)
    difficulty = torch.rand(500, 16, generator=generator) + 0.2
    first, second = (size * difficulty * (1 + 0.05 * torch.randn(500, 16, generator=generator)) for size in (2, 6))
    ratios, errors = torch.tensor(list(map(paired_ratio, second.tolist(), first.tolist()))).T
    # Errors that were not paired would be 7 times as large.
    assert (ratios.mean().item(), errors.mean().item()) == pytest.approx((3, ratios.std().item()), rel=0.1)
    assert paired_ratio([1.0], [2.0]) == (0.5, None) and paired_ratio([1.0, 2.0], [0.0, 0.0]) == (None, None)


def test_the_tail_the_kinds_and_the_bands_equal_those_computed_without_the_package(text, tmp_path, monkeypatch):
    folder = write_model(tmp_path / "long", num_hidden_layers=1, max_position_embeddings=2048)
    (other := tmp_path / "other.txt").write_text("a\x1b[2J\n" * 600)
    # One sample at a time, as at a long context.
    monkeypatch.setattr(divergence, "MAX_HIDDEN_BYTES", 1)
    result = evaluate(folder, "fp8_channel", target="sm80", data=[text, other], windows=2, length=800)
    base = Model(folder)
    tokens = torch.cat([load_samples(base, source, SampleSize(2, 800)) for source in (text, other)])
    kl = kl_of_fp8(folder, tokens)
    expected = {"calibration.txt": kl[:2], "other.txt": kl[2:], "1-511": kl[:, :511], "512-799": kl[:, 511:]}
    found = {name: subset.kl_windows for name, subset in (result.kinds | result.positions).items()}
    assert found == {name: pytest.approx(own.mean(1).tolist(), rel=2e-3) for name, own in expected.items()}
    assert (result.kl_p99, result.worst.kl) == pytest.approx((kl.quantile(0.99).item(), kl.max().item()), rel=2e-3)
    worst = result.worst
    assert kl[worst.sample, worst.position - 1].item() == pytest.approx(kl.max().item(), rel=2e-3)
    assert worst.token == printable(load_tokenizer(base.files).decode(tokens[worst.sample, worst.position]))
    assert worst.kind == ("calibration.txt", "other.txt")[worst.sample // 2]


def test_the_models_own_text_has_a_row_for_each_kind(dense):
    result = evaluate(dense, "int4_g32", windows=6, length=8)
    kinds = [held_out_kind(number) for number in range(6)]
    assert len(result.kinds) > 2 and not result.positions
    for kind, subset in result.kinds.items():
        assert subset.kl_windows == [kl for kl, own in zip(result.kl_windows, kinds, strict=True) if own == kind]


def test_the_command_puts_checkpoints_in_one_table(dense, text, tmp_path, mixedq):
    stored, copy = as_fp8_checkpoint(dense, tmp_path / "fp8"), shutil.copytree(dense, tmp_path / "co\x1bpy")
    (other := tmp_path / "calibration.txt").write_text("\x1b\n" * 100)
    command = ["eval", stored, copy, "--base", dense, "--data", text, "--data", other, *FLAGS]
    code, out, _ = mixedq(*command, "--by-layer")
    assert code == 0 and "\x1b" not in out
    assert all(words in out for words in (str(text), str(other), "(baseline)", "mlp.down_proj", "No layer of"))
    first, second = json.loads(mixedq(*command, "--baseline", "none", "--json")[1])["rows"]
    assert first["kl"] > 0 and (second["kl"], second["ratio"], second["bits"]) == (0, 0, 16)
    assert len(first["kl_windows"]) == 6 and list(second["kinds"]) == [str(text), str(other)]


def test_a_lone_16_bit_model_gets_the_engines_default_and_a_note(dense, text, mixedq):
    _, out, err = mixedq("eval", dense, "--base", dense, "--data", text, *FLAGS, "--json")
    assert json.loads(out)["bits"] == pytest.approx(8, abs=0.01) and "add --recipe stored" in err


def test_the_baseline_can_be_chosen_and_is_not_repeated(dense, text):
    def names(*recipes, **options):
        return [row.name for row in compare(dense, recipes, data=text, **SIZES, **options).rows]

    assert names("int4_g32", baseline="fp8_block") == ["int4_g32", "fp8_block (baseline)"]
    assert names("int4_g32", "int4_g128") == ["int4_g32", "int4_g128"]


def test_mistakes_are_named(dense, text, tmp_path, mixedq):
    for arguments, message in (
        ([dense, dense], "as --base"),
        ([dense, dense, "--base", dense, "--revision", "main"], "--revision is that of a single model"),
        ([dense, dense, "--base", dense, "--update-card"], "one export"),
        ([dense, "--data", text], "twice"),
        ([dense, "--baseline", "int4_g12x"], "int4_g12x"),
        ([dense, "--base", write_model(tmp_path / "shallow"), "--by-layer"], "differ in depth"),
    ):
        code, out, err = mixedq("eval", "--data", text, *FLAGS, *arguments)
        assert (code, out) == (2, "")
        assert message in err


def test_running_out_of_memory_names_the_fix(dense, text, mixedq):
    with mock.patch.object(Model, "advance", side_effect=torch.OutOfMemoryError):
        code, _, err = mixedq("eval", dense, "--data", text, *FLAGS)
    assert code == 2 and "smaller --max-seq-length" in err
