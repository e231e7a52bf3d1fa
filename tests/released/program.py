"""A user's program, written against the release at commit 93c9288. Do not change it to follow a rename.

It uses every public name, argument, flag, recipe key and JSON field of that release, and nothing else. Each step runs
in a copy of `stored/` and returns what it saw. `record.py` saved what the release saw, in `seen.json`.
"""

import contextlib
import importlib.metadata
import inspect
import io
import json
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import vllm_mixedq

NAMES = """CheckpointError Evaluation Export MixedqError Plan QuantizedLinear RecipeError UnsupportedError evaluate
explain plan quantize quantize_linear register""".split()  # noqa: SIM905
PLAN_FIELDS = "text recipe schemes bits total_bytes predicted_kl speedup measured_share summary warnings"
EXPORT_FIELDS = "folder bits total_bytes stock_refuses transformers_refuses warnings"
LINEAR_FIELDS = "in_features out_features kernel fallbacks"

MENU = "int4_g32,int8_channel,fp8_channel,none"
TEXT = {"data": "text.txt", "windows": 2, "length": 32}
TEXT_FLAGS = "--data text.txt --windows 2 --length 32"
LAYERS = [
    f"model.layers.{index}.{name}"
    for index in (0, 1)
    for name in ("self_attn.q_proj", "self_attn.v_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj")
]
EVERY_KEY = {
    "version": 1,
    "target": "sm90",
    "weight": ["int8_channel", "none"],
    "input": "auto",
    "hadamard": False,
    "rounding": "rtn",
    "kernel": "auto",
    "fused": "split",
    "strict": False,
    "ignore": ["layers.0.self_attn.o_proj"],
    "ignored_layers": [r"re:.*\.0\.mlp\.down_proj"],
    "modules_to_not_convert": ["*.1.self_attn.o_proj"],
    "dynamic": [
        {r"-:.*\.1\.self_attn\.v_proj": {}},
        {"+:.*q_proj": {"bits": 4, "group_size": 32, "sym": False, "rounding": "clip"}},
        {"+:.*(gate|up)_proj": {"weight": "fp8_channel", "input": "fp8_token", "hadamard": True, "kernel": "triton"}},
    ],
}


def mixedq(line, status=0):
    """Run the `mixedq` command, and return its standard output."""
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="mixedq")
    out, err, code = io.StringIO(), io.StringIO(), None
    with (
        mock.patch.object(sys, "argv", ["mixedq", *shlex.split(line)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            script.load()()
        except SystemExit as stop:
            code = stop.code
    assert code == status, err.getvalue()
    assert not status or err.getvalue().startswith("error: "), err.getvalue()
    return out.getvalue()


def fields(value, names):
    return {name: getattr(value, name) for name in names.split()}


def as_dict(result):
    """Return `result.to_dict()`, whose keys must be attributes too."""
    plain = result.to_dict()
    assert all(hasattr(result, key) for key in plain)
    for key in ("layers", "cards"):
        for entry, item in zip(plain.get(key, ()), getattr(result, key, ()), strict=True):
            assert all(hasattr(item, name) for name in entry)
    return plain


def names_and_signatures():
    def describe(function):
        return {
            name: {"position": None if one.kind is one.KEYWORD_ONLY else index, "required": one.default is one.empty}
            for index, (name, one) in enumerate(inspect.signature(function).parameters.items())
        }

    public = {name: getattr(vllm_mixedq, name) for name in NAMES if name in vllm_mixedq.__all__}
    functions = {name: value for name, value in public.items() if name.islower()}
    functions |= {"Plan.save": vllm_mixedq.Plan.save, "Plan.plot": vllm_mixedq.Plan.plot}
    errors = {name: value for name, value in public.items() if name.endswith("Error")}
    bases = (ValueError, vllm_mixedq.MixedqError)
    return {
        "names": dict.fromkeys(public, True),
        "functions": {name: describe(function) for name, function in functions.items()},
        "errors": {name: [issubclass(error, base) for base in bases] for name, error in errors.items()},
    }


def commands_and_flags():
    assert mixedq("--version") == f"mixedq {vllm_mixedq.__version__}\n"
    commands = ("explain", "tune", "doctor", "plan", "quantize", "eval")
    return {
        command: dict.fromkeys(re.findall(r"(?:^  |, )(--?[a-z][a-z-]*)", mixedq(f"{command} --help"), re.M), True)
        for command in commands
    }


def every_recipe_key():
    Path("keys.json").write_text(json.dumps(EVERY_KEY))
    layers = " ".join(f"--layer {name}" for name in LAYERS)
    return {
        "call": as_dict(vllm_mixedq.explain("model", EVERY_KEY, layers=LAYERS)),
        "command": json.loads(mixedq(f"explain model --recipe keys.json {layers} --json")),
    }


def the_stored_recipe():
    return as_dict(vllm_mixedq.explain("model", "recipe.yaml", layers=LAYERS, target="sm80"))


def the_stored_scores():
    saved = Path("scores.json").read_bytes()
    found = vllm_mixedq.plan("model", bits=6.5, menu=MENU, target="sm80", scores="scores.json", **TEXT)
    assert Path("scores.json").read_bytes() == saved, "the model was scored again"
    return fields(found, PLAN_FIELDS)


def the_stored_export():
    return as_dict(vllm_mixedq.explain("export", layers=LAYERS, target="sm80"))


def a_quantized_linear_layer():
    import torch

    generator = torch.Generator().manual_seed(0)
    linear = torch.nn.Linear(64, 4)
    for parameter in linear.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator)
    layer = vllm_mixedq.quantize_linear(linear=linear, weight="fp8_channel", input="fp8_token", kernel="reference")
    assert isinstance(layer, vllm_mixedq.QuantizedLinear)
    return fields(layer, LINEAR_FIELDS) | {
        "output": layer(torch.randn(2, 64, generator=generator)).tolist(),
        "values": layer.dequantize()[:, :2].tolist(),
        "codes": [str(layer.weight.dtype), *layer.weight.shape],
        "bias": layer.bias.tolist(),
        "state_dict": {name: list(tensor.shape) for name, tensor in layer.state_dict().items()},
    }


def mistakes():
    def error_of(model, recipe):
        try:
            vllm_mixedq.explain(model, recipe, layers=LAYERS)
        except vllm_mixedq.MixedqError as error:
            return {kind.__name__: True for kind in type(error).__mro__ if kind.__name__ in NAMES}

    mixedq("explain model --recipe no_such_scheme --layer lm_head", status=2)
    Path("model/config.json").write_text("{")
    return {"recipe": error_of("export", {"wieght": "fp8_block"}), "checkpoint": error_of("model", None)}


def explaining():
    report = vllm_mixedq.explain(
        model="model", recipe="recipe.yaml", target="sm80", tp=2, layers=(), trust_remote_code=False
    )
    printed = mixedq("explain model --recipe int4_g32 --target sm90 --tp 1 --trust-remote-code --json")
    return {"call": as_dict(report), "command": json.loads(printed)}


def planning():
    import yaml

    shared = {"menu": MENU.split(","), "target": "sm80", "scores": "new.json", **TEXT}
    said = []
    found = vllm_mixedq.plan(
        model="model",
        bits=9.0,
        recipe={"ignore": ["layers.0.mlp.down_proj"]},
        rounding="rtn",
        portable=True,
        strategy="kl",
        memory="auto",
        force=True,
        trust_remote_code=False,
        say=said.append,
        **shared,
    )
    assert isinstance(found, vllm_mixedq.Plan)
    found.save(path="planned.json", force=True)
    found.plot(path="planned.svg", force=True)
    assert json.loads(Path("planned.json").read_text()) == found.recipe and "<svg" in Path("planned.svg").read_text()
    seen = {"bits": fields(found, PLAN_FIELDS)}
    shared["scores"] = "scores.json"
    for budget, amount in (("size", "90KiB"), ("max_kl", 0.01), ("speedup", 1.0)):
        seen[budget] = fields(vllm_mixedq.plan("model", **{budget: amount}, **shared, say=said.append), PLAN_FIELDS)
    assert said

    flags = f"--menu {MENU} --target sm80 --scores scores.json {TEXT_FLAGS} --force"
    more = "--recipe fp8_channel --rounding rtn --portable --strategy kl --memory full --plot p.svg --trust-remote-code"
    for line in (f"--bits 6.5 {more} -o", "--size 90KiB --output", "--max-kl 0.01 -o", "--speedup 1 -o"):
        mixedq(f"plan model {line} planned.yaml {flags}")
        seen[line.split()[0]] = yaml.safe_load(Path("planned.yaml").read_text())
    return seen


def quantizing():
    def written(folder):
        return json.loads(Path(folder, "config.json").read_text())["quantization_config"]

    export = vllm_mixedq.quantize(
        model="model",
        recipe="recipe.yaml",
        output="called",
        rounding="gptq",
        target="sm80",
        kv_scales=True,
        fold=True,
        force=True,
        trust_remote_code=False,
        **TEXT,
    )
    assert isinstance(export, vllm_mixedq.Export)
    flags = f"--rounding gptq {TEXT_FLAGS} --target sm80 --kv-scales --fold --force --trust-remote-code"
    mixedq(f"quantize model --recipe recipe.yaml --output typed {flags}")
    assert written("typed") == written("called")
    mixedq("quantize model --recipe recipe.yaml -o again")
    for name in (path.name for path in Path("export").glob("*.safetensors")):
        assert Path("again", name).read_bytes() == Path("export", name).read_bytes()
    return fields(export, EXPORT_FIELDS) | {"config": written("called")}


def evaluating():
    result = vllm_mixedq.evaluate(
        model="model", recipe="recipe.yaml", base=None, target="sm80", trust_remote_code=False, **TEXT
    )
    assert isinstance(result, vllm_mixedq.Evaluation)
    printed = mixedq(f"eval export --recipe stored --base model --target sm80 {TEXT_FLAGS} --trust-remote-code --json")
    return {"call": as_dict(result), "command": json.loads(printed)}


def the_stored_text_cache():
    """`cache/` is the caller's VLLM_CACHE_ROOT, and holds text that the model wrote."""
    saved = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.json")}
    result = vllm_mixedq.evaluate("model", "recipe.yaml", target="sm80", windows=2, length=16)
    assert saved and {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.json")} == saved
    return as_dict(result)


def tuning_flags():
    """Timings cannot be compared, so this stops at the recipe, once every flag has been accepted."""
    return mixedq("tune model --recipe no_such_scheme --tp 2 --trust-remote-code", status=2)


QUICK_STEPS = [
    names_and_signatures,
    commands_and_flags,
    every_recipe_key,
    the_stored_recipe,
    the_stored_scores,
    the_stored_export,
    a_quantized_linear_layer,
    mistakes,
]
SLOW_STEPS = [explaining, planning, quantizing, evaluating, the_stored_text_cache, tuning_flags]


def serving(start_engine):
    """Return a prompt's logprobs from the export, and from the model under the recipe."""
    from vllm import SamplingParams

    vllm_mixedq.register()
    seen, prompt = {}, list(range(40, 56))
    for model, overrides in (("export", {}), ("model", {"mixedq": "recipe.yaml"})):
        with start_engine(model, quantization="mixedq", hf_overrides=overrides) as llm:
            (output,) = llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1, prompt_logprobs=0))
        pairs = zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
        seen[model] = [entry[token].logprob for token, entry in pairs]
    return seen
