"""The held-out prompts, from which the model writes its evaluation text. Changing them changes what `eval` measures."""

import random
from typing import NamedTuple


class Prompt(NamedTuple):
    text: str
    is_chat: bool = False


TOPICS = (
    *("vaccination", "coral reefs", "sourdough", "wind turbines", "tropical storms"),
    *("mortgages", "cricket", "pop music", "child care", "job interviews"),
)
TASKS = ("walk a directory tree", "find the shortest path", "multiply matrices", "compare version numbers")

_ARTICLES = (
    "{Topic}\n\nFrom the encyclopedia\n\n",
    "History of {topic}\n\nIn {year},",
    "{Topic}: a biography of its pioneer\n\nBorn in {year} in",
    "== {Topic} ==\n\nThe",
    "Abstract. We study {topic} and",
    "On {day} March {year}, the",
)
_OTHER_PROSE = (
    "LONDON, June {day} - Officials said on Tuesday that {topic}",
    'Chapter {day}\n\n"I know nothing about {topic}," she said,',
    "Posted on May {day}\n\nI've been thinking about {topic} lately, and honestly",
    "Review: the new book on {topic} (",
    "Section {day}. Terms that apply to {topic}\n\n(a)",
    "Interview transcript: {topic}\n\nQ:",
)
_CODE = (
    '"""Helpers to {task}."""\n\nimport',
    '# Copyright {year}\n\nimport os\nimport sys\n\n\nclass Handler:\n    """{Task}.',
    '    def run(self, *args, **options):\n        """{Task}."""\n        if',
    "/* {Task}. */\n#include <stdio.h>\n#include <stdlib.h>\n\nstatic",
    "// {Task}\nexport function",
    "package org.example;\n\n/** {Task}. */\npublic class",
    "import unittest\n\n# How we {task}\nclass Test",
    "#!/bin/bash\n# {Task}\n",
)
_QUESTIONS = (
    "Explain {topic} to a beginner.",
    "Write a short story that involves {topic}.",
    "What are the pros and cons of spending a year on {topic}?",
    "Write a function to {task}, and explain it.",
    "Draft a friendly email to a colleague about {topic}.",
    "Hi! I'm worried about my talk on {topic} tomorrow. Any advice?",
    "Give me {day} facts about {topic} as a list.",
    "My program fails when I try to {task}. How do I debug it?",
)
_MATHS = (
    Prompt("A shop sells {day} boxes for ${year}. What do 7 boxes cost? Think step by step.", True),
    Prompt("Problem {day}. Solve $x^2 - {day}x + {year} = 0$.\n\nSolution."),
    Prompt("\\begin{{theorem}}\nLet $n > {day}$ and"),
    Prompt('Data on {topic}:\n\n[{{"id": {day}, "year": {year}, "'),
)
_LANGUAGES = (
    "Im Jahr {year} wurde die Stadt",
    "En {year}, le gouvernement a décidé de",
    "La historia de la región comienza en {year}, cuando",
    "{year}年，这座城市的",  # noqa: RUF001
    "В {year} году учёные",  # noqa: RUF001
    "{year}年に日本で",
    "Nel {year} la squadra",
    "Em {year}, a empresa",
)
_ARTICLE, _PROSE, _PROGRAM, _LANGUAGE = ([*map(Prompt, kind)] for kind in (_ARTICLES, _OTHER_PROSE, _CODE, _LANGUAGES))
_CHAT = [Prompt(question, True) for question in _QUESTIONS]
_PROMPT_KINDS = (
    *(_ARTICLE, _PROGRAM, _CHAT, _PROSE, _MATHS, _ARTICLE, _PROGRAM, _CHAT),
    *(_LANGUAGE, _ARTICLE, _PROGRAM, _CHAT, _PROSE, _ARTICLE, _PROGRAM, _PROSE),
)
_KIND_NAMES = {
    "prose": _ARTICLE + _PROSE,
    "code": _PROGRAM,
    "chat": _CHAT,
    "maths": _MATHS,
    "other languages": _LANGUAGE,
}


def held_out_kind(sample_idx: int) -> str:
    """Return the kind of text that an evaluation sample has: prose, code, chat, maths or other languages."""
    prompt = _PROMPT_KINDS[sample_idx % len(_PROMPT_KINDS)][0]
    return next(name for name, prompts in _KIND_NAMES.items() if prompt in prompts)


def held_out_prompt(sample_idx: int, chooser: random.Random) -> Prompt:
    """Return an evaluation sample's prompt. Kinds alternate, so a few samples cover them all."""
    topic, task = chooser.choice(TOPICS), chooser.choice(TASKS)
    template = chooser.choice(_PROMPT_KINDS[sample_idx % len(_PROMPT_KINDS)])
    words = {"topic": topic, "task": task, "Topic": topic[0].upper() + topic[1:], "Task": task[0].upper() + task[1:]}
    text = template.text.format(**words, year=chooser.randrange(1700, 2024), day=chooser.randrange(2, 29))
    return Prompt(text, template.is_chat)
