"""Data that is blended with the model's own text, and data that is too short."""

import argparse
import math

import pytest

from vllm_mixedq import plan, quantize
from vllm_mixedq.cli import arguments
from vllm_mixedq.planner.data import samples as samples_module
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.data.sources import DataError, calibration_data, data_digest
from vllm_mixedq.planner.data.text_cost import text_cost
from vllm_mixedq.planner.model.costs.shapes import ModelShape
from vllm_mixedq.planner.model.layerwise import Model

LENGTH = 8


@pytest.fixture(scope="module")
def model(dense):
    return Model(dense)


@pytest.fixture
def tiny(tmp_path):
    (path := tmp_path / "tiny.txt").write_text("Hello")
    return path


def load(model, data, count, blend=None, **options):
    """Return the samples, what was said after the summary of the data, and the warnings."""
    said, warned, size = [], [], SampleSize(count, LENGTH)
    samples = load_samples(model, calibration_data(data, blend), size, say=said.append, warn=warned.append, **options)
    return samples.tolist(), said[1:], warned


@pytest.mark.parametrize(("blend", "order"), [(0.5, "dododo"), (0.25, "ddodddod"), (0.01, "dod"), (0.99, "odo")])
def test_own_samples_are_spread_among_those_of_the_data(model, text, blend, order):
    parts = {"d": iter(load(model, text, order.count("d"))[0]), "o": iter(load(model, None, order.count("o"))[0])}
    assert load(model, text, len(order), blend) == ([next(parts[one]) for one in order], [], [])


def test_blending_is_offered_until_a_share_is_chosen(model, text):
    samples, (offer,), _ = load(model, text, 2)
    assert "--blend" in offer
    assert load(model, text, 2, 0) == (samples, [], [])
    samples, _, (warning,) = load(model, text, 2, 1)
    assert samples == load(model, None, 2)[0]
    assert "no sample" in warning


@pytest.mark.parametrize("blend", [-0.1, 1.5, math.nan, True, "half"])
def test_a_share_that_is_not_one_is_refused(dense, text, blend):
    with pytest.raises(DataError, match="from 0 to 1"):
        plan(dense, bits=5, data=text, blend=blend)


def test_blend_needs_data(dense, tmp_path):
    with pytest.raises(DataError, match="Give --data"):
        quantize(dense, "int4_g32", tmp_path / "out", rounding="gptq", blend=0.5)


def test_the_bare_flag_is_a_half():
    arguments.add_blend(parser := argparse.ArgumentParser())
    assert [parser.parse_args(flags).blend for flags in ([], ["--blend"], ["--blend", "0.2"])] == [None, 0.5, 0.2]


def test_only_a_blend_changes_what_scores_are_known_by(text):
    unchosen, none, quarter, half = (data_digest(calibration_data(text, blend)) for blend in (None, 0, 0.25, 0.5))
    assert unchosen == none == data_digest(text)
    assert len({none, quarter, half}) == 3


def test_the_estimate_counts_the_own_samples(model, text, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))

    def seconds(count, data):
        size = SampleSize(count, LENGTH)
        return text_cost(model, ModelShape(model), size, has_data=data is not None, data=data).seconds

    assert seconds(256, calibration_data(text, None)) == 0
    assert 0 < seconds(256, calibration_data(text, 0.25)) == seconds(64, None) < seconds(256, None)


def test_short_data_gives_what_it_has(model, tiny, monkeypatch):
    (whole,), _, (warning,) = load(model, tiny, 4, at_most=True)
    assert len(whole) == 5
    assert "1 x 5 tokens in place of 4 x 8" in warning
    assert "--blend" in warning
    samples, _, _ = load(model, tiny, 4, 0.5, at_most=True)
    assert [sample[:5] == whole for sample in samples] == [False, True, False]
    monkeypatch.setattr(samples_module, "start_tokens", lambda tokenizer: [200])
    assert load(model, tiny, 4, at_most=True)[0] == [[200, *whole]]
    tiny.write_text("a" * 20)
    assert [*map(len, load(model, tiny, 4, at_most=True)[0])] == [LENGTH] * 2
    tiny.write_text("a")
    with pytest.raises(DataError, match="too short: it has 1 token"):
        load(model, tiny, 4, at_most=True)


@pytest.mark.parametrize(
    ("blend", "words"),
    [(None, "1 x 5 tokens of `tiny.txt`"), (0.01, "`tiny.txt and the model's own text (--blend 0.01)`")],
)
def test_quantize_takes_very_little_text_and_its_card_says_what_was_used(dense, tiny, tmp_path, blend, words):
    recipe = {"weight": "int4_g32", "ignore": ["model.layers.1", "model.layers.2"]}
    export = quantize(dense, recipe, tmp_path / "out", rounding="gptq", data=tiny, blend=blend, max_seq_length=LENGTH)
    assert any("tiny.txt has only 5 tokens" in warning for warning in export.warnings)
    assert words in (export.folder / "README.md").read_text()
