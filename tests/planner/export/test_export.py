"""What `mixedq quantize` writes, as Transformers and the real engine read it."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.engines import prompt_logprobs
from tests.support.mixedq import CHECKPOINTS, serve
from tests.support.models import load_reference, random_token_ids, write_model
from vllm_mixedq import quantize
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.export.folder import resume
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.targets import CPU, gpu

TOKENS = random_token_ids(48)
MIXED = {
    "weight": "int4_g32",
    "ignore": ["model.layers.1.self_attn.o_proj"],
    "dynamic": {
        r"+:.*\.0\..*down_proj": {"weight": "int3_g96"},
        r"+:.*\.1\..*down_proj": {"weight": "fp8_channel", "input": "none"},
        "+:.*v_proj": {"weight": "int6_g64"},
    },
    "fused": "split",
}
slow = pytest.mark.slow


@torch.no_grad()
def logits(folder, recipe="stored", target=CPU, tokens=TOKENS):
    model = Model(folder)
    model.plans = model.resolve(model.resolver(load_recipe(recipe), target))
    model.load_all()
    return model.network(torch.tensor([tokens])).logits[0]


def distance(values, expected):
    return float((values - expected).norm() / expected.norm())


@pytest.fixture
def calibrated(text, tmp_path):
    def run(model, recipe, name="out", **options):
        options = {"rounding": "gptq", "data": text, "windows": 8, "length": 64} | options
        return quantize(model, recipe, tmp_path / name, **options)

    return run


@pytest.fixture(scope="module")
def qwen_moe(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("qwen_moe"), "qwen3_moe")


@pytest.mark.parametrize("rounding", ["rtn", "clip", "mse"])
@pytest.mark.parametrize(
    "recipe",
    [MIXED, "int5_g32_zp", "fp8_block", "fp8_tensor", "mxfp4", {"weight": "int8_channel", "input": "int8_token"}],
    ids=lambda recipe: str(recipe)[:28],
)
def test_an_export_is_exactly_what_loading_makes(dense, tmp_path, recipe, rounding):
    recipe = {"weight": recipe} if isinstance(recipe, str) else recipe
    folder = quantize(dense, recipe, tmp_path / "out", rounding=rounding).folder
    assert logits(folder, target=gpu(90)).equal(logits(dense, recipe | {"rounding": rounding}, gpu(90)))


@pytest.mark.parametrize(
    ("model_type", "recipe", "tolerance"),
    [
        ("llama", MIXED, 1e-4),
        ("phi3", "int4_g32", 1e-4),
        ("qwen3", {"weight": "fp8_tensor", "input": "fp8_static"}, 0.03),
        ("qwen3_moe", "int5_g32", 0.02),
        ("llama", "nvfp4", 0.04),
        pytest.param("mixtral", "int4_g32", 0.02, marks=slow),
        pytest.param("qwen3_moe", {"weight": "fp8_channel", "input": "none"}, 1e-4, marks=slow),
        pytest.param("llama", "fp8_block", 0.03, marks=slow),
        pytest.param("llama", "mxfp4", 0.04, marks=slow),
        pytest.param("llama", {"weight": "mxfp8", "input": "none"}, 0.04, marks=slow),
    ],
)
def test_transformers_computes_the_same(tmp_path, calibrated, model_type, recipe, tolerance):
    """It decodes experts, and types with byte scales, in bfloat16. Tolerances are under half the rounding's effect."""
    # Every token takes every expert, so that a rounding error cannot change its route.
    shape = {"mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4}, "qwen3_moe": {"num_experts_per_tok": 4}}
    source = write_model(tmp_path / "source", model_type, **shape.get(model_type, {}))
    result = calibrated(source, recipe, fold=True)
    dtype = torch.bfloat16 if tolerance == 0.04 else torch.float32
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(result.folder, dtype=dtype)(torch.tensor([TOKENS])).logits[0]
    ours = logits(result.folder, target=gpu(90))
    assert not result.transformers_refuses
    assert distance(theirs.float(), ours) < tolerance < distance(logits(source), ours) / 2


@pytest.mark.parametrize(
    ("model", "recipe", "reason"),
    [
        ("dense", "int4_g32_zp", "zero points"),
        ("sparse", "int4_g32", "stacked"),
        ("qwen_moe", {"weight": "int4_g32", "ignore": ["layers.0"]}, "one scheme"),
        ("dense", {"weight": "int4_g32", "dynamic": {"+:.*embed_tokens": {}}}, "embedding"),
    ],
)
def test_what_transformers_is_said_to_refuse_it_does(request, tmp_path, model, recipe, reason):
    result = quantize(request.getfixturevalue(model), recipe, tmp_path / "out")
    assert result.transformers_refuses and all(reason in why for why in result.transformers_refuses.values())
    try:
        _, report = load_reference(result.folder, output_loading_info=True)
    except (RuntimeError, AttributeError):
        return
    assert report["missing_keys"]


@pytest.mark.parametrize(
    ("model_type", "settings", "recipe"),
    [
        ("granitemoe", {"num_local_experts": 4}, MIXED),
        (
            "llama",
            {"tie_word_embeddings": True},
            {"weight": "int4_g32_zp", "dynamic": {"+:.*(lm_head|embed_tokens)": {}}},
        ),
        pytest.param(
            "llama", {"tie_word_embeddings": True}, {"weight": "nvfp4", "dynamic": {"+:lm_head": {}}}, marks=slow
        ),
        pytest.param("qwen3_moe", {}, {"weight": "int3_g32_zp", "ignore": ["re:.*down_proj"]}, marks=slow),
        pytest.param("qwen3", {}, {"weight": "fp8_tensor", "input": "fp8_static"}, marks=slow),
    ],
)
def test_the_engine_serves_a_sharded_export(tmp_path, calibrated, monkeypatch, model_type, settings, recipe):
    monkeypatch.setattr(resume, "SHARD_BYTES", 100_000)
    source = write_model(tmp_path / "source", model_type, **settings)
    folder = calibrated(source, recipe, kv_scales=True, fold=True).folder
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    # KV scales make an FP8 cache the default, and the reference below has none.
    with serve(folder, dtype="float16", kv_cache_dtype="float16") as llm:
        served = prompt_logprobs(llm, TOKENS)
    expected, unquantized = (
        logits(model).log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]] for model in (folder, source)
    )
    assert (served - expected).abs().mean() < 0.2 * (unquantized - expected).abs().mean()


def held_out_error(source, folder, recipe="stored"):
    """On new text of the calibration text's characters."""
    text = "".join(random.Random(1).choices([chr(code) for code in range(32, 127)], k=200))
    tokens = AutoTokenizer.from_pretrained(source).encode(text)
    return distance(logits(folder, recipe, tokens=tokens), logits(source, tokens=tokens))


# Every token takes every expert, so that a rounding error cannot change its route.
@pytest.mark.parametrize(
    ("model_type", "settings"), [("qwen3", {}), ("granitemoe", {"num_local_experts": 2, "num_experts_per_tok": 2})]
)
def test_gptq_beats_clipping_on_held_out_text(tmp_path, calibrated, model_type, settings):
    source = write_model(tmp_path / "source", model_type, **settings)
    fitted = held_out_error(source, calibrated(source, "int4_g64", windows=48, length=128).folder)
    clipped = held_out_error(source, source, {"weight": "int4_g64", "rounding": "clip"})
    assert fitted < 0.8 * clipped


def test_a_later_layer_is_refitted_to_undo_an_earlier_ones_error(dense, calibrated):
    """Layers that keep 8 bits round almost exactly, so only the refit can bring the model closer."""
    first = {r"+:.*\.0\.": {"weight": "int4_g32"}}
    alone, helped = (
        calibrated(dense, {"weight": rest, "dynamic": first}, rest, windows=48, length=128).folder
        for rest in ("none", "int8_g32")
    )
    assert held_out_error(dense, helped) < 0.97 * held_out_error(dense, alone)


@pytest.mark.parametrize(
    ("model_type", "folded"),
    [
        ("llama", {"input_layernorm", "post_attention_layernorm"}),
        ("qwen3_moe", {"input_layernorm"}),
        ("gemma2", set()),
    ],
)
def test_scales_are_folded_only_where_the_model_stays_the_same(tmp_path, calibrated, model_type, folded):
    """A router reads the norm before the experts, and Gemma's norms add one to their weight."""
    # Every token takes every expert, so that a rounding error cannot change its route.
    source = write_model(tmp_path / "source", model_type, **{"num_experts_per_tok": 4} if "moe" in model_type else {})
    before = load_file(f"{source}/model.safetensors")
    for fold in (False, True):
        folder = calibrated(source, "int8_g32", force=True, fold=fold).folder
        after = load_file(folder / "model.safetensors")
        changed = {name.split(".")[-2] for name in before if "norm" in name and not before[name].equal(after[name])}
        assert changed == (folded if fold else set())
        assert distance(logits(folder), logits(source)) < 0.05


def test_static_scales_cover_twice_what_the_text_reaches(dense, text, calibrated):
    folder = calibrated(dense, {"weight": "fp8_channel", "input": "fp8_static"}, rounding=None, kv_scales=True).folder
    model, seen = load_reference(dense), []
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments))
    with torch.no_grad():
        cache = model(load_samples(Model(dense), text, SampleSize(8, 64)), use_cache=True).past_key_values.layers[1]
    tensors = load_file(folder / "model.safetensors")
    for name, values in [
        ("mlp.down_proj.input_scale", seen[0]),
        ("self_attn.k_scale", cache.keys),
        ("self_attn.v_scale", cache.values),
    ]:
        assert tensors[f"model.layers.1.{name}"].item() == pytest.approx(values.abs().max().item() / 224, rel=1e-4)
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["kv_cache_scheme"]["num_bits"] == 8


def test_experts_that_no_token_reaches_are_named(tmp_path, calibrated):
    source = write_model(tmp_path / "source", "qwen3_moe", num_experts=8, num_hidden_layers=1)
    result = calibrated(source, "int8_g32", windows=1, length=2)
    assert "no token reached" in result.warnings[0]
    assert distance(logits(result.folder), logits(source)) < 0.05


@pytest.mark.parametrize("name", ["awq_int4_gemm", "gptq_int3_zp_v1", "ct_fp8_tensor_static", "modelopt_mixed"])
def test_layers_that_are_quantized_on_disk_keep_their_values(tmp_path, name):
    folder = quantize(CHECKPOINTS / name, "stored", tmp_path / "out").folder
    source, copy = Model(CHECKPOINTS / name), Model(folder)
    for before, after in zip(source.stored, copy.stored, strict=True):
        torch.testing.assert_close(copy.read(after), source.read(before), rtol=1e-6, atol=0)


def test_the_folder_has_the_tokenizer_and_the_recipe(dense, tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("weight: int4_g32  # café\nkernel: cpu\n", "utf-16")
    result = quantize(dense, recipe, tmp_path / "new" / "out")
    assert result.bits == 4.5 and AutoTokenizer.from_pretrained(result.folder).chat_template
    assert "int4_g32  # café" in (result.folder / "mixedq_recipe.yaml").read_text()
    assert len({path.stat().st_mode for path in result.folder.iterdir()}) == 1
