"""The prompts of the model's own text."""

import hashlib
import random

import pytest
from transformers import AutoTokenizer

from vllm_mixedq.planner.data import prompts
from vllm_mixedq.planner.data.calibration_prompts import KINDS, calibration_kind, calibration_prompt, calibration_tokens

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
WITH_TOOLS = (
    "<tools>{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_calls }}{% endfor %}"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURNS


@pytest.fixture(scope="module")
def render(dense):
    tokenizer = AutoTokenizer.from_pretrained(dense)

    def rendered(kind, template):
        tokenizer.chat_template = template
        return tokenizer.decode(calibration_tokens(tokenizer, KINDS.index(kind)))

    return rendered


def test_the_first_samples_cover_the_main_kinds():
    assert {*map(calibration_kind, range(8))} >= {"encyclopedia", "manual", "python", "code", "chat", "language"}


def test_prompts_are_filled_in_hardly_repeat_and_avoid_the_held_out_subjects():
    texts = [str(calibration_prompt(number)) for number in range(512)]
    assert len(set(texts)) > 500
    for word in ("<<", ">>", *prompts.TOPICS, *prompts.TASKS):
        assert not [text for text in texts if word in text.lower()]
    assert all(str(calibration_prompt(number, 1)) != texts[number] for number in range(32))


@pytest.mark.parametrize(
    ("template", "start", "result"),
    [
        (WITH_TOOLS, '<tools>[{"type": "function"', '[tool]{"high_c"'),
        (TURNS, "[system]To call one of these", '[user]The function returned: {"high_c"'),
        (NO_SYSTEM, "[user]To call one of these", '[user]The function returned: {"high_c"'),
        ("{{ raise_exception('no') }}", "Tools: [", 'Tool: {"high_c"'),
        (None, "Tools: [", 'Tool: {"high_c"'),
    ],
)
def test_tools_and_their_calls_reach_the_model_with_any_template(render, template, start, result):
    text = render("tools", template)
    assert text.startswith(start)
    assert text.count("get_weather") == 2
    assert result in text


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_only_reasoning_is_written_in_thinking_mode(render, switch):
    template = TURNS + "{% if " + switch + " is not false %}<think>{% endif %}"
    assert render("reasoning", template).endswith("<think>")
    assert not render("chat", template).endswith("<think>")


def test_the_held_out_prompts_are_those_of_the_release():
    texts = [tuple(prompts.held_out_prompt(number, random.Random(number))) for number in range(256)]
    assert hashlib.sha256(ascii(texts).encode()).hexdigest()[:12] == "11a5dda31b18"
    kinds = [prompts.held_out_kind(number) for number in range(256)]
    assert set(kinds) == {"prose", "code", "chat", "maths", "other languages"}
    assert all(is_chat == (kind == "chat") for (_, is_chat), kind in zip(texts, kinds, strict=True) if kind != "maths")
