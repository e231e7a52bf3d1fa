"""What the release at commit 93c9288 offered still works, and what it wrote still opens."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from tests.released import program

HERE = Path(__file__).parent
SEEN = json.loads((HERE / "seen.json").read_text())
# Their wording may change, and their type may not.
PROSE = {"why", "fallbacks", "warnings", "summary", "text", "unused_rules", "stock_refuses", "transformers_refuses"}
# vLLM's order of preference among these changes from release to release.
STOCK_KERNELS = {"marlin", "humming", "machete"}
# Another CPU or thread count sums bf16 products in another order.
TOLERANCES = dict.fromkeys(("kl", "kl_windows", "predicted_kl", "ppl", "base_ppl"), (0.1, 0.0))
TOLERANCES |= {"kl_se": (0.5, 1e-3), "top1": (0.0, 0.1), "logprobs": (0.0, 0.05)}
# An export has gained the names that vLLM and Transformers look its layers up by, beside those on disk.
LISTS_OF_NAMES = {"targets", "ignore"}
# The release took 90% of a card and no overhead. The memory model counts both as vLLM does.
CARD_ROOM, CARD_TOLERANCE = {"kv_cache_bytes", "kv_cache_tokens"}, 0.04


def is_as_good_a_plan(old, new):
    """A budget in bytes now plans the embedding too, so its answer has the same form, fits, and does no more damage."""
    has_same_form = all(type(new.get(name)) is type(value) for name, value in old.items())
    return has_same_form and all(new[name] <= old[name] for name in ("total_bytes", "predicted_kl") if name in old)


def differences(old, new, path=()):
    """Yield a line for each part of `old` that `new` lacks or contradicts. `new` may have more keys."""
    key = next((part for part in reversed(path) if isinstance(part, str)), None)
    if type(old) is not type(new):
        is_same = False
    elif key in PROSE:
        is_same = {type(item) for item in new} <= {str}
    elif key == "kernel" and str(old) in STOCK_KERNELS:
        is_same = new in STOCK_KERNELS
    elif key in LISTS_OF_NAMES and "config" in path and isinstance(old, list):
        is_same = [name for name in new if not name.startswith("re:") or name in old] == old
    elif key in CARD_ROOM and "cards" in path:
        is_same = new == pytest.approx(old, rel=CARD_TOLERANCE)
    elif path in (("size",), ("--size",)) and isinstance(old, dict):
        is_same = is_as_good_a_plan(old, new)
    elif isinstance(old, dict):
        for name, value in old.items():
            yield from differences(value, new.get(name, KeyError(name)), (*path, name))
        return
    elif isinstance(old, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, (*path, index))
        return
    else:
        relative, absolute = TOLERANCES.get(key, (1e-4, 1e-6))
        is_same = new == (pytest.approx(old, rel=relative, abs=absolute) if isinstance(old, float) else old)
    if not is_same:
        yield f"{'.'.join(map(str, path))} was {old!r}, and is {new!r}"


@pytest.fixture
def stored_files(tmp_path, monkeypatch):
    shutil.copytree(HERE / "stored", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(tmp_path / "cache")):
        yield


@pytest.mark.parametrize(
    "step", [*program.QUICK_STEPS, *(pytest.param(step, marks=pytest.mark.slow) for step in program.SLOW_STEPS)]
)
def test_the_program_sees_what_it_saw(stored_files, step):
    seen = json.loads(json.dumps(step(), default=os.fspath))
    assert not (found := list(differences(SEEN[step.__name__], seen))), "\n".join(found)


def test_no_function_has_gained_a_required_argument():
    for function, arguments in program.names_and_signatures()["functions"].items():
        required = {name for name, argument in arguments.items() if argument["required"]}
        assert required <= set(SEEN["names_and_signatures"]["functions"][function])


@pytest.mark.slow
def test_the_export_and_the_recipe_are_served_as_they_were(stored_files):
    from tests.support.engines import start_engine
    from tests.support.models import reference_logprobs

    unquantized = reference_logprobs("model", list(range(40, 56))).tolist()
    for model, logprobs in program.serving(start_engine).items():
        assert not list(differences(SEEN["serving"][model], logprobs, ("logprobs",)))
        assert list(differences(SEEN["serving"][model], unquantized, ("logprobs",)))


def test_a_lost_target_or_a_worse_plan_is_a_difference():
    old = {"config": {"targets": ["a", "b"]}, "size": {"total_bytes": 9, "predicted_kl": 0.2}}
    new = {"config": {"targets": ["a", "b", "re:c"]}, "size": {"total_bytes": 8, "predicted_kl": 0.1}}
    assert not list(differences(old, new))
    for change in ({"config": {"targets": ["a", "re:b"]}}, {"size": {"total_bytes": 8, "predicted_kl": 0.3}}):
        assert len(list(differences(old, new | change))) == 1


@pytest.mark.parametrize(
    "change", [{"size": 1}, {"bytes": 2}, {"bytes": 1.0}, {"kl": 0.13}, {"why": "text"}, {"why": [{}]}, {"shards": []}]
)
def test_a_rename_or_another_value_is_a_difference(change):
    old = {"bytes": 1, "kl": 0.1, "why": ["old words"], "shards": ["q"]}
    new = {"kl": 0.1, "why": ["new words"], "shards": ["q"], "added": 1}
    assert not list(differences(old, new | {"bytes": 1}))
    assert len(list(differences(old, new | ({} if "size" in change else {"bytes": 1}) | change))) == 1
