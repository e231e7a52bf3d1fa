import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.models import load_reference, write_model
from vllm_mixedq.planner.data import samples, self_generated
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.data.sources import DataError
from vllm_mixedq.planner.model.layerwise import Model

CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]


def samples_of(folder, data, count, length, **options):
    return load_samples(Model(folder), data, SampleSize(count, length), **options)


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=1)


def test_samples_span_the_file(model, tmp_path, monkeypatch):
    decode = AutoTokenizer.from_pretrained(model).batch_decode
    (path := tmp_path / "a.txt").write_text("abcdefghijklmnopqrstuvwxyz")
    assert decode(samples_of(model, path, 3, 4)) == ["abcd", "lmno", "wxyz"]
    with pytest.raises(DataError, match=r"too short: it has 26 tokens.*--num-calibration-samples 6"):
        samples_of(model, path, 7, 4)
    with pytest.raises(DataError, match="--max-seq-length 512"):
        samples_of(model, path, 1, 513)
    with pytest.raises(DataError, match="at least 1"):
        samples_of(model, path, 0, 4)
    monkeypatch.setattr(samples, "CHARACTERS_TO_TOKENIZE", 1)
    path.write_text("a" * 100_000 + "b" * 100_000)
    monkeypatch.setattr(samples, "_PIECE_LENGTH", 8)
    assert decode(samples_of(model, path, 2, 4)) == ["aaaa", "bbbb"]


def test_a_sample_starts_with_a_whole_chat_in_the_models_template(model, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(lines(*[{"messages": CHAT}] * 9))
    found = AutoTokenizer.from_pretrained(model).batch_decode(samples_of(model, path, 3, 30))
    assert found == ["user: Why?\nassistant: Because."] * 3


def with_template(model, folder, template):
    shutil.copytree(model, folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def first_sample(model, path, records, length):
    """Return the start of the first record as the model reads it, and what was said after the summary."""
    path.write_text(lines(*records))
    (tokens,) = samples_of(model, path, 1, length, say=(said := []).append)
    return AutoTokenizer.from_pretrained(model).decode(tokens), said[1:]


CALLS = [{"function": {"name": "f", "arguments": '{"in": "Oslo"}'}}]
TOOL_CHAT = {
    "tools": [{"name": "f"}],
    "messages": [
        {"role": "developer", "content": "Go", "name": "ann"},
        {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": CALLS},
        {"role": "tool", "content": "4", "tool_call_id": "c1"},
    ],
}
WHOLE = (
    "{{ tools[0].function.name }}{% for m in messages %}<{{ m.role }}>{{ m.name }}{{ m.tool_call_id }}"
    "{{ m.reasoning_content }}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments.in }}{% endfor %}"
    "{% endfor %}"
)
PARTS_ONLY = "{% for m in messages %}{% for p in m.content if p.type == 'text' %}<{{ p.text }}>{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "expected", "lost"),
    [
        (WHOLE, "f<system>annGo<assistant>HmOslo<tool>c14", []),
        (PARTS_ONLY, "<Go><><4>", ["tools", "tool calls", "reasoning"]),
        (
            "",
            'Tools: [{"type": "function", "function": {"name": "f"}}]\n\nDeveloper: Go\n\n'
            'Assistant: Hm\n{"name": "f", "arguments": {"in": "Oslo"}}\n\nTool: 4\n\n',
            [],
        ),
    ],
    ids=["whole", "parts", "none"],
)
def test_a_chat_reaches_the_template_whole(model, tmp_path, template, expected, lost):
    model = with_template(model, tmp_path / "model", template)
    text, said = first_sample(model, tmp_path / "a.jsonl", [TOOL_CHAT], len(expected))
    assert text == expected
    assert said == [f"The model's chat template has no place for the {part} of 1 chat." for part in lost]


def test_a_sharegpt_call_stays_text_for_a_template_without_calls(model, tmp_path):
    chat = [{"from": "function_call", "value": '{"name": "f"}'}]
    assert first_sample(model, tmp_path / "a.jsonl", [chat, chat], 24) == ('assistant: {"name": "f"}', [])


def test_a_role_that_the_template_passes_over_is_named(model, tmp_path):
    template = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
    model = with_template(model, tmp_path / "model", template)
    text, said = first_sample(model, tmp_path / "a.jsonl", [[*CHAT, {"role": "critic", "content": "No."}]], 12)
    assert (text, said) == (
        "Why?Because.",
        ["The model's chat template has no place for the 'critic' messages of 1 chat."],
    )


def test_a_few_chats_that_the_template_refuses_are_counted(model, tmp_path):
    template = "{{ raise_exception('user first') if messages[0].role != 'user' else messages | join('', 'content') }}"
    model, path = with_template(model, tmp_path / "model", template), tmp_path / "a.jsonl"
    text, (said,) = first_sample(model, path, [CHAT[::-1], CHAT, CHAT], 16)
    assert text == "Why?Because.Why?"
    assert said.startswith(f"Left out 1 of 3 records. The first is {path}, line 1: the model's chat template refuses")
    with pytest.raises(DataError, match=r"line 2: .*\(user first\).* 2 of 3 records cannot be used"):
        first_sample(model, path, [CHAT, CHAT[::-1], CHAT[::-1]], 2)


def test_token_ids_are_used_as_they_are_within_the_vocabulary(model, tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_text(lines({"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6]}))
    assert samples_of(model, path, 2, 3).tolist() == [[1, 2, 3], [4, 5, 6]]
    for wrong in -100, Model(model).config.vocab_size:
        path.write_text(lines({"input_ids": [1, 2, 3]}, {"input_ids": [4, wrong]}))
        with pytest.raises(DataError, match=f"line 2: the token id {wrong} is outside the model's vocabulary"):
            samples_of(model, path, 1, 2)
    monkeypatch.setattr(samples, "CHARACTERS_TO_TOKENIZE", 1)
    monkeypatch.setattr(samples, "_PIECE_LENGTH", 8)
    path.write_text(lines({"input_ids": [1] * 1000 + [2] * 1000}))
    assert samples_of(model, path, 2, 4).tolist() == [[1] * 4, [2] * 4]


def test_own_text_is_sampled_from_the_model_and_cached_by_its_content(model, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    first = samples_of(model, None, 32, 96)
    held_out = samples_of(model, None, 32, 96, held_out=True)
    with torch.no_grad():
        log_p = load_reference(model)(held_out).logits[:, -17:-1].log_softmax(-1)
    # A sample's mean log-probability is minus the entropy. Another sample's tokens are far less likely.
    sampled, shuffled = (log_p.gather(2, tokens[:, -16:, None]).mean() for tokens in (held_out, held_out.roll(1, 0)))
    assert abs(sampled - (log_p.exp() * log_p).sum(-1).mean()) < 0.3 < sampled - shuffled

    copy = shutil.copytree(model, tmp_path / "copy")
    with monkeypatch.context() as patch:
        patch.setattr(self_generated, "load_whole", pytest.fail)
        assert samples_of(copy, None, 5, 96).equal(first[:5])
    (cached,) = (tmp_path / "cache").rglob("calibration*.json")
    cached.write_text('{"version": 1, "wind')
    assert samples_of(model, None, 32, 96).equal(first)
    assert not (held_out == first).all(1).any()
    write_model(copy, "llama", num_hidden_layers=1, seed=1)
    assert not samples_of(str(copy), None, 32, 96).equal(first)
