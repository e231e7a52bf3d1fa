"""A model writes its own text at the most precise form that fits."""

import json
import random
import weakref

import pytest
import torch

from tests.support.models import VOCAB_SIZE, load_reference, write_model
from tests.support.popular import ARCHITECTURES, write_popular
from vllm_mixedq import quantize
from vllm_mixedq.errors import MixedqError
from vllm_mixedq.planner.data import self_generated, text_model, writing
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.text_model import PLAIN, PRECISIONS, choose_layout, load_whole
from vllm_mixedq.planner.data.tokens import load_tokenizer
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.costs.shapes import ModelShape
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.memory import FreeMemory

LENGTH = 8
PLENTY = FreeMemory(1 << 40)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def no_quick_bfloat16(monkeypatch):
    monkeypatch.setattr(text_model, "fast_dtype", lambda device: torch.float32)


def layouts_of(model, length=LENGTH):
    """Yield each layout that is chosen as the host's memory shrinks, with the least memory that gives it."""
    shape = ModelShape(model)
    layout = choose_layout(model, shape, length, PLENTY)
    while layout.fits:
        yield layout
        layout = choose_layout(model, shape, length, FreeMemory(layout.host_bytes - 1))


def layout_at(model, words, length=LENGTH):
    return next(layout for layout in layouts_of(model, length) if layout.precision.words == words)


def written(model, room, count=2, length=LENGTH):
    """Return the samples that the model writes with so much memory free, and what was said."""
    said, size = [], SampleSize(count, length)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "free_memory", lambda device: FreeMemory(room))
        tokenizer = load_tokenizer(model.files)
        return self_generated.generated_samples(model, tokenizer, size, held_out=False, say=said.append), said


def bytes_held(whole):
    weights = {id(matrix.weight): matrix.weight for unit in whole.units for matrix in unit.matrices}
    return sum(part.nbytes for weight in weights.values() for part in weight.held.parameters())


@torch.no_grad()
def error_of(whole, reference):
    tokens = torch.tensor([random.Random(0).choices(range(256), k=24)])
    expected = reference(tokens).logits
    return float((whole.network(input_ids=tokens).logits - expected).norm() / expected.norm())


def test_less_memory_gives_a_smaller_batch_and_then_fewer_bits(tmp_path):
    model = Model(write_model(tmp_path / "model", dtype=torch.float32, num_hidden_layers=12))
    chosen = [(PRECISIONS.index(layout.precision), -layout.batch_size) for layout in layouts_of(model, 40)]
    assert chosen == sorted(chosen)
    assert {precision for precision, _ in chosen} == set(range(len(PRECISIONS)))
    assert chosen[0] == (0, -32)
    assert (1, -1) in chosen


@pytest.mark.parametrize(
    ("model_type", "words", "bits", "most_error"),
    [
        ("qwen3", "as stored", 16, 1e-5),
        ("qwen3", "at 8 bits", 8.125, 0.04),
        ("qwen3", "at 4.5 bits", 4.5, 0.5),
        ("qwen3", "at 4 bits", 4.125, 0.5),
        ("gemma2", "at 8 bits", 8.125, 0.04),
        ("gpt2", "as stored", 16, 1e-5),
        ("qwen3_moe", "as stored", 16, 1e-5),
    ],
)
def test_a_compact_model_is_that_small_and_computes_alike(model_type, words, bits, most_error, tmp_path):
    folder = write_model(tmp_path / "model", model_type, num_hidden_layers=4)
    model = Model(folder)
    whole = load_whole(model, layout_at(model, words))
    count = sum(unit.num_weights for unit in model.units) - model.is_tied * VOCAB_SIZE * 128
    assert 8 * bytes_held(whole) / count == pytest.approx(bits, rel=0.01)
    assert error_of(whole, load_reference(folder)) < most_error


def test_a_quantized_checkpoint_is_held_as_it_is_stored(dense, tmp_path):
    model = Model(quantize(dense, "int5_g32", tmp_path / "int5").folder)
    plain = load_whole(model, layout_at(model, "unquantized"))
    whole = load_whole(model, layout_at(model, "as stored"))
    assert bytes_held(whole) < 1.01 * model.files.total_bytes
    assert error_of(whole, plain.network) < 1e-3


def test_a_model_that_reads_a_weight_itself_gets_its_values(dense):
    model = Model(dense)
    whole = load_whole(model, layout_at(model, "as stored"))
    assert whole.head.weight.T.sum(1).equal(model.read(model.head).float().T.sum(1))


def test_the_weights_fill_each_gpu_and_then_the_host(sparse):
    model = Model(sparse)
    shape = ModelShape(model)
    (whole,) = choose_layout(model, shape, LENGTH, FreeMemory(1 << 30, [1 << 30])).gpu_bytes
    card = whole - 4 * sum(unit.num_weights for unit in model.units) + 400_000
    # With no GPUs, both cards are the CPU.
    layout = choose_layout(model, shape, LENGTH, FreeMemory(1 << 30, [card, 400_000]))
    assert (layout.precision.words, layout.batch_size) == ("as stored", 32)
    assert layout.gpu_bytes[0] <= card
    assert 300_000 < layout.gpu_bytes[1] <= 400_000
    on_host = [unit for unit, places in layout.places.items() if None in places]
    assert on_host
    assert all(unit.num_groups > 1 or unit.unit.layer_idx is None for unit in on_host)
    assert "on GPU 1" in str(layout)
    assert error_of(load_whole(model, layout), load_reference(sparse)) < 1e-5


def test_smaller_batches_write_the_same_samples_and_only_those_asked_for(dense, cache):
    model = Model(dense)
    room = next(layout for layout in layouts_of(model, 40) if layout.batch_size == 2).host_bytes
    first, said = written(model, room, 2, 40)
    assert "as stored, in batches of 2" in said[0]
    (path,) = cache.rglob("calibration*")
    assert len(json.loads(path.read_text())["windows"]) == 2
    more, _ = written(model, room, 3, 40)
    assert more[:2].equal(first)
    plain, said = written(model, PLENTY.host, 3, 40)
    assert not said
    assert plain.equal(more)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_writes_with_compact_weights(name, tmp_path):
    model = Model(write_popular(tmp_path / "model", name))
    tokens = torch.tensor([random.Random(0).choices(range(256), k=8)])
    plain, stored = (load_whole(model, layout_at(model, words)) for words in ("unquantized", "as stored"))
    with torch.no_grad():
        expected = plain.network(input_ids=tokens).logits
        assert (stored.network(input_ids=tokens).logits - expected).norm() < 1e-4 * expected.norm()
    samples, said = written(model, layout_at(model, "at 4 bits", 40).host_bytes, 1, 40)
    assert samples.shape == (1, 40)
    assert "at 4 bits" in said[0]


def test_text_is_cached_by_precision_and_the_more_precise_is_preferred(dense, cache, monkeypatch):
    model = Model(dense)
    room = layout_at(model, "at 4 bits").host_bytes
    _, said = written(model, room)
    assert "with its weights at 4 bits" in said[0]
    (coarse,) = cache.rglob("calibration*")
    coarse.write_text(json.dumps({"version": 1, "windows": [[7] * LENGTH] * 2}))
    assert written(model, room)[0].unique().tolist() == [7]
    plain, _ = written(model, PLENTY.host)
    assert plain.unique().tolist() != [7]
    monkeypatch.setattr(self_generated, "load_whole", pytest.fail)
    assert written(model, room)[0].equal(plain)
    assert written(model, 0)[0].equal(plain)


@pytest.mark.parametrize("words", ["unquantized", "at 8 bits"])
def test_the_weights_are_freed_once_the_text_is_written(words, sparse, monkeypatch):
    model, weights = Model(sparse), []

    def watched(*arguments):
        whole = load_whole(*arguments)
        weights.extend(weakref.ref(matrix.weight) for unit in whole.units for matrix in unit.matrices)
        return whole

    monkeypatch.setattr(self_generated, "load_whole", watched)
    written(model, layout_at(model, words).host_bytes)
    assert weights
    assert all(weight() is None for weight in weights)


@pytest.mark.parametrize("wrong", [VOCAB_SIZE, -1, 1 << 70, 0.5, "a", None])
def test_a_cached_id_that_the_model_lacks_is_written_again(wrong, dense, cache):
    model = Model(dense)
    first, _ = written(model, PLENTY.host, 2, 3)
    (path,) = cache.rglob("calibration*")
    entry = json.loads(path.read_text())
    entry["windows"][1][1] = wrong
    path.write_text(json.dumps(entry))
    assert written(model, PLENTY.host, 2, 3)[0].equal(first)


def test_a_model_that_does_not_fit_at_4_bits_is_refused_with_the_sizes(dense):
    model = Model(dense)
    *_, least = layouts_of(model)
    assert least.precision is not PLAIN
    assert written(model, least.host_bytes)[0].shape == (2, LENGTH)
    with pytest.raises(MixedqError, match=r"even at 4 bits.* needs \d.* and \d.* can be used.* --data"):
        written(model, least.host_bytes - 1, 33)


def test_a_few_long_samples_are_not_written_in_a_whole_batch(dense):
    model = Model(dense)
    sizes = [choose_layout(model, ModelShape(model), length, PLENTY, 3).batch_size for length in (512, 2048)]
    assert sizes == [32, 4]


def test_calibration_text_is_written_in_bfloat16_and_larger_batches_where_that_is_quick(dense, monkeypatch):
    monkeypatch.setattr(text_model, "fast_dtype", lambda device: torch.bfloat16)
    model = Model(dense)
    shape = ModelShape(model)
    exact, quick = (choose_layout(model, shape, LENGTH, PLENTY, 128, is_quick=one) for one in (False, True))
    assert (exact.batch_size, exact.matmul_dtype) == (32, torch.float32)
    assert (quick.precision, quick.batch_size, quick.matmul_dtype) == (PLAIN, 64, torch.bfloat16)
    assert choose_layout(model, shape, LENGTH, FreeMemory(1 << 40, [1 << 40]), 128, is_quick=True).batch_size == 128
    whole = load_whole(model, quick)
    assert bytes_held(whole) < 1.01 * model.files.total_bytes
    assert 1e-4 < error_of(whole, load_reference(dense)) < 0.03


def test_cached_samples_are_kept_and_only_the_rest_are_written(dense, cache):
    model = Model(dense)
    whole, _ = written(model, PLENTY.host, 70)
    for name, kept in (("0", [[7] * LENGTH] * 3), ("64", [])):
        (path,) = cache.rglob(f"calibration-{LENGTH}-{name}.json")
        path.write_text(json.dumps({"version": 1, "windows": kept}))
    again, _ = written(model, PLENTY.host, 70)
    assert again[:3].unique().tolist() == [7]
    assert again[3:].equal(whole[3:])


@pytest.mark.parametrize(
    "name", [name if name == "qwen3" else pytest.param(name, marks=pytest.mark.exhaustive) for name in ARCHITECTURES]
)
def test_a_preallocated_cache_gives_the_same_text(name, tmp_path, monkeypatch):
    monkeypatch.setattr(text_model, "fast_dtype", lambda device: torch.bfloat16)
    model = Model(write_popular(tmp_path / "model", name))
    layout = choose_layout(model, ModelShape(model), 48, PLENTY, is_quick=True)
    whole, tokenizer = load_whole(model, layout), load_tokenizer(model.files)

    def write():
        return writing.write_batch(whole, tokenizer, numbers=[0, 8], length=48, held_out=True, advance=lambda: None)

    quick = write()
    monkeypatch.setattr(writing, "_preallocate", lambda cache, length: None)
    assert quick.equal(write())


def test_half_of_each_kind_begins_mid_text_after_the_start_token(dense, monkeypatch):
    monkeypatch.setattr(writing, "start_tokens", lambda tokenizer: [200])
    monkeypatch.setattr(writing, "calibration_tokens", lambda *_: list(range(20)))
    samples, _ = written(Model(dense), PLENTY.host, 32, 17)
    assert samples[:, 0].unique().tolist() == [200]
    assert all(text.roll(int(text[0])).tolist() == list(range(16)) for text in samples[:, 1:])
    is_rotated = samples[:, 1] != 0
    assert is_rotated[:8].sum() == 4
    assert (is_rotated[:16] != is_rotated[16:]).all()
    assert len(samples[:, 1].unique()) > 8
