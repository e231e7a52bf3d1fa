import json

import pytest

from vllm_mixedq.planner.data.chats import Chat
from vllm_mixedq.planner.data.documents import read_documents
from vllm_mixedq.planner.data.records import read_record
from vllm_mixedq.planner.data.sources import DataError


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def document_of(record):
    return read_record(record, "here")[0]


SYSTEM, USER, ANSWER = turn("system", "Be brief."), turn("user", "Three fours?"), turn("assistant", "12")
COMPLETION = {"id": "1", "choices": [{"index": 0, "message": ANSWER | {"tool_calls": [], "refusal": None}}]}
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"in": "Oslo"}}}


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Three fours?", "input": "", "output": "12"},
        {"code": "en", "prompt": "Three fours?", "response": "12"},
        {"text": "", "messages": [], "question": "Three fours?", "answer": 12},
        {"prompt": "Three fours?", "chosen": "12", "rejected": "7"},
        {"problem": "Three fours?", "solution": "12"},
        {"prompt": [USER], "completion": [ANSWER]},
        {"input": [USER], "output": "12", "reasoning": "off"},
        {"prompt": "Three fours?", "chosen": [USER, ANSWER]},
        {"chosen": [USER, ANSWER], "rejected": [USER]},
        {"messages": [USER], "response": "12"},
        {"messages": [USER, ANSWER], "response": "12"},
        {"request": {"model": "m", "messages": [USER]}, "response": COMPLETION, "code": 200},
        {"request": json.dumps({"messages": [USER]}), "response": json.dumps(COMPLETION)},
        {"body": {"prompt": "Three fours?"}, "response": {"body": {"choices": [{"text": "12"}]}}},
        {"conversations": [{"from": "Human", "value": "Three fours?"}, {"from": "gpt", "value": 12}]},
        {"conversations": {"from": ["human", "gpt"], "value": ["Three fours?", "12"]}},
        [turn("user", [{"text": "Three "}, {"image": "x"}, {"type": "text", "value": "fours?"}]), ANSWER],
    ],
)
def test_spellings_of_one_chat(record):
    assert document_of(record) == Chat([USER, ANSWER])


def test_what_lies_beside_the_messages():
    alpaca = {"system": "Be brief.", "history": [["Three fours?", "12"]], "instruction": "Three fours?", "output": "12"}
    assert document_of(alpaca) == Chat([SYSTEM, USER, ANSWER, USER, ANSWER])
    assert document_of({"system": "Be brief.", "messages": [USER]}) == Chat([SYSTEM, USER])
    assert document_of({"system": "Be brief.", "messages": [SYSTEM, USER]}) == Chat([SYSTEM, USER])
    assert document_of({"question": "Two less two?", "answer": 0}).messages[1] == turn("assistant", "0")
    route = '{"from": "Oslo", "to": "Lima"}'
    assert document_of({"prompt": f"[{route}]", "response": route}).messages[1] == turn("assistant", route)
    assert document_of({"prompt": [USER]}) == Chat([USER])
    assert document_of({"prompt": "Alone", "code": "en"}) == "Alone"
    assert document_of({"prompt": "Add one", "code": "x += 1"}) == "x += 1"


@pytest.mark.parametrize(
    "record",
    [
        {
            "tools": TOOLS,
            "messages": [
                USER,
                turn(
                    "assistant",
                    None,
                    tool_calls=[CALL | {"function": {"name": "weather", "arguments": '{"in": "Oslo"}'}}],
                ),
                turn("tool", {"degrees": 4}, tool_call_id="1"),
            ],
        },
        {
            "tools": [{"name": "weather", "input_schema": {"type": "object"}}],
            "messages": [
                USER,
                turn("assistant", [{"type": "tool_use", "id": "1", "name": "weather", "input": {"in": "Oslo"}}]),
                turn("user", [{"type": "tool_result", "tool_use_id": "1", "content": '{"degrees": 4}'}]),
            ],
        },
    ],
    ids=["openai", "anthropic"],
)
def test_tools_calls_and_results(record):
    expected = [USER, turn("assistant", "", tool_calls=[CALL]), turn("tool", '{"degrees": 4}', tool_call_id="1")]
    assert document_of(record) == Chat(expected, TOOLS)


def test_sharegpt_tool_turns():
    turns = {"function_call": json.dumps(CALL["function"] | {"id": "1"}), "observation": "frost"}
    record = {"conversations": [{"from": a, "value": b} for a, b in turns.items()], "tools": json.dumps([FUNCTION])}
    asking = turn("assistant", "", tool_calls=[CALL], value=turns["function_call"])
    assert document_of(record) == Chat([asking, turn("tool", "frost")], TOOLS)


@pytest.mark.parametrize("arguments", [None, "", "{broken", "[]"])
def test_arguments_that_are_no_object_become_an_empty_one(arguments):
    chat = document_of([turn("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])])
    assert chat.messages[0]["tool_calls"][0]["function"] == {"name": "f", "arguments": {}}


def test_reasoning_goes_under_each_name_that_templates_read():
    expected = Chat([USER, ANSWER | dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "Add up.")])
    assert document_of([USER, ANSWER | {"reasoning_content": "Add up."}]) == expected
    assert document_of([USER, turn("assistant", [{"type": "thinking", "thinking": "Add up."}, "12"])]) == expected
    assert document_of({"question": "Three fours?", "reasoning": "Add up.", "answer": "12"}) == expected


def test_token_ids_lose_their_padding():
    for record in [
        [5, 6],
        {"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0], "labels": [-100] * 4},
        {"input_ids": [[5, 0], [6, 0]], "attention_mask": [[True, False], [True, False]]},
        {"input_ids": "[5, 6]"},
    ]:
        assert document_of(record).ids.tolist() == [5, 6]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"input_ids": [1 << 70]}, "no token id"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "not as long"),
        ({"messages": "[{'role': 'user'} {'role': 'assistant'}]"}, "not JSON"),
        ({"messages": [USER], "tools": ["weather"]}, "no JSON schema"),
        ([turn("assistant", "", tool_calls=[{}])], "names no function"),
        ({"code": "en", "words": "Hello"}, "no field holds a text"),
    ],
)
def test_odd_records_are_explained(record, message):
    with pytest.raises(DataError, match=f"here.*{message}"):
        document_of(record)


def test_what_was_read_and_what_was_not_is_said(tmp_path):
    photo = turn("user", [{"type": "image_url", "image_url": "x"}, {"type": "text", "text": "What?"}])
    records = [{"messages": [USER], "response": "12", "id\x1b": 1}, {"messages": [photo]}, {"text": ""}, {"words": "a"}]
    (path := tmp_path / "a.json").write_text(json.dumps(records))
    assert len(read_documents(path, (said := []).append)) == 2
    assert said[0].startswith(f"Left out 1 of 3 records. The first is {path}, item 4: no field holds")
    assert said[1:] == [
        r"Read 2 records of a.json, from the fields: messages, response (in 1). Fields not read: id\x1b. "
        "Left out as blank: 1 record.",
        "Only the text is used of 1 chat with images, audio or files.",
    ]
