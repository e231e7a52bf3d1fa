"""A bad recipe stops in the front end, and a bad checkpoint names its tensor."""

import functools
import pickle

import pytest
import torch

from tests.support.mixedq import CHECKPOINTS, as_fp8_checkpoint, edited_copy, serve

DOWN = "model.layers.1.mlp.down_proj"
V = "model.layers.1.self_attn.v_proj"


def front_end(model, recipe, **arguments):
    from vllm.engine.arg_utils import EngineArgs

    overrides = {"mixedq": recipe}
    return EngineArgs(
        model=str(model), quantization="mixedq", hf_overrides=overrides, **arguments
    ).create_engine_config()


def without(name):
    return lambda tensors: tensors.pop(name)


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name])})


def with_first(value):
    def change(tensor):
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[0] = value
        return tensor

    return change


def as_pytorch_file(folder):
    """With no headers to read, the loader's own checks are all that there is."""
    from safetensors.torch import load_file

    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("missing.yaml", "cannot read missing.yaml"),
        ({"wieght": "fp8_block"}, "Did you mean 'weight'"),
        ("fp8_blok", "Did you mean 'fp8_block'"),
        ({"dynamic": {"+:(": {}}}, "invalid regex"),
        ({"dynamic": {r"+:(.|..|.)+\d{9}(?<!.)": {}}}, "ran past its time limit"),
    ],
)
def test_a_bad_recipe_stops_before_any_worker(qwen, recipe, message):
    with pytest.raises(ValueError, match=message):
        front_end(qwen, recipe)


def test_a_stock_overlay_is_refused(qwen):
    with pytest.raises(ValueError, match="--quantization-config would override mixedq"):
        front_end(qwen, None, quantization_config={"linear": "fp8_per_tensor"})


def test_any_change_of_recipe_changes_the_compile_cache_key(qwen, tmp_path):
    from vllm.config.utils import hash_factors

    path = tmp_path / "recipe.yaml"
    first, second = "'+:.*q_proj': {weight: int8_g32}", "'+:.*proj': {weight: int4_g32}"
    texts = [f"dynamic: {{{first}, {second}}}", f"dynamic: {{{second}, {first}}}", f"dynamic: {{{first}}}"]
    keys = []
    for text in [*texts, f"{texts[0]}\nkernel: reference", f"{texts[0]}\ntarget: sm90", f"{texts[0]} # a comment"]:
        path.write_text(text)
        keys.append(hash_factors(front_end(qwen, str(path)).compile_factors()))
    assert len(set(keys[:-1])) == 5
    assert keys[-1] == keys[0]


def test_workers_need_no_recipe_file(qwen, tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("ignore: ['re:.*mlp']")
    sent = pickle.dumps(front_end(qwen, str(path)).quant_config)
    path.unlink()
    assert pickle.loads(sent).recipe.matcher.find([DOWN]) == {0}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without(f"{V}.weight"), f"'{V}.weight' is missing"),
        (without(f"{DOWN}.weight"), f"{DOWN}.weight"),
        (without("model.layers.0.self_attn.k_proj.weight"), "model.layers.0.self_attn.qkv_proj.weight.k"),
        (without("model.norm.weight"), "model.norm.weight"),
        (without("model.embed_tokens.weight"), "model.embed_tokens.weight"),
        (changed(f"{V}.weight", with_first(torch.nan)), f"'{V}.weight' holds NaN or infinity"),
        (changed("model.layers.0.mlp.up_proj.weight", with_first(torch.inf)), "0.mlp.up_proj.weight' holds NaN"),
        (changed(f"{DOWN}.weight", lambda w: w[:, :-1]), f"'{DOWN}.weight' has shape"),
        (changed(f"{DOWN}.weight", lambda w: w.to(torch.float8_e4m3fn)), f"'{DOWN}.weight' in model.safetensors is F8"),
    ],
)
def test_a_damaged_16_bit_checkpoint(either_route, tmp_path, edit, message):
    folder = edited_copy(either_route, tmp_path / "model", edit)
    with pytest.raises(ValueError, match=message), serve(folder, {"ignore": ["layers.0"]}):
        pass


@pytest.mark.parametrize("has_headers", [True, False], ids=["safetensors", "pytorch file"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without(f"{V}.weight_scale_inv"), f"'{V}.weight_scale_inv' is missing"),
        (without(f"{DOWN}.input_scale"), f"'{DOWN}.input_scale' is missing"),
        (changed(f"{V}.weight", torch.Tensor.bfloat16), f"'{V}.weight'.* is BF16, where fp8_block has F8_E4M3"),
        (changed(f"{V}.weight", with_first(0x7F)), f"'{V}.weight' holds NaN"),
        (changed(f"{V}.weight_scale_inv", with_first(torch.inf)), f"'{V}.weight_scale_inv' holds NaN"),
        (changed(f"{DOWN}.weight_scale_inv", torch.t), rf"'{DOWN}.weight_scale_inv'.* has shape \[4, 2\]"),
        (changed(f"{DOWN}.input_scale", torch.zeros_like), f"'{DOWN}.input_scale' is not positive"),
        (changed("lm_head.weight", lambda w: w.to(torch.float8_e4m3fn)), "'lm_head.weight.*(F8_E4M3|is missing)"),
    ],
)
def test_a_damaged_fp8_checkpoint(qwen, tmp_path, edit, message, has_headers):
    folder = edited_copy(as_fp8_checkpoint(qwen, tmp_path / "fp8", [128, 128], 0.1), tmp_path / "model", edit)
    with (
        pytest.raises(ValueError, match=message),
        serve(folder if has_headers else as_pytorch_file(folder), {"target": "sm90"}),
    ):
        pass


@pytest.mark.parametrize(
    ("source", "edit", "message"),
    [
        ("gptq_int4", changed("model.layers.0.mlp.up_proj.qzeros", with_first(0)), "up_proj.qzeros' holds zero points"),
        ("gptq_int4_act_order", changed("model.layers.0.mlp.up_proj.g_idx", with_first(99)), "g_idx' names a group"),
        (
            "fp8_block_ue8m0",
            changed("model.layers.0.mlp.up_proj.weight_scale_inv", lambda s: s.float() * 1.1),
            "powers of two",
        ),
    ],
)
def test_values_that_contradict_the_config(tmp_path, source, edit, message):
    with pytest.raises(ValueError, match=message), serve(edited_copy(CHECKPOINTS / source, tmp_path / "model", edit)):
        pass


def test_a_truncated_file_stops_in_the_front_end(qwen, tmp_path):
    path = edited_copy(qwen, tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"model.safetensors is truncated.*Download or copy the file again"):
        front_end(path.parent, None)


@pytest.mark.parametrize("wraps_ours", [False, True])
def test_a_model_that_replaces_our_loader_is_not_called_damaged(qwen, monkeypatch, wraps_ours):
    from vllm_mixedq.engine.methods.linear import MixedqLinearMethod

    ours = MixedqLinearMethod._receiver

    def models_loader(method, leaf):
        return functools.wraps(ours(method, leaf))(lambda *_: None) if wraps_ours else lambda *_: None

    monkeypatch.setattr(MixedqLinearMethod, "_receiver", models_loader)
    with pytest.raises(ValueError, match=r"loads model.layers.0.self_attn.qkv_proj in a way of its own"), serve(qwen):
        pass
