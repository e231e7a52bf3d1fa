import json

import pytest
from huggingface_hub import constants


@pytest.mark.parametrize(
    ("line", "messages"),
    [
        ("plna model", ["unknown command 'plna'. Did you mean 'plan'?"]),
        (
            "plan m --bit 5 --roundng=gptq -or.yaml",
            ["'--bit'. Did you mean '--bits'?", "'--roundng'. Did you mean '--rounding'?"],
        ),
        ("explain m -recipe x", ["'-recipe'. Did you mean '--recipe'?"]),
        ("doctor --zzz", ["unknown flag '--zzz'.\n"]),
        ("explain --layer x -- --model", ["'--model' is not a folder"]),
    ],
)
def test_a_mistyped_command_or_flag_is_named(mixedq, line, messages):
    code, out, err = mixedq(*line.split())
    assert (code, out) == (2, "") and all(message in err for message in messages), err


@pytest.mark.parametrize("path", ["models/my-modle", "./models/my-modle/"])
def test_a_mistyped_folder_gets_the_nearest_one(mixedq, tmp_path, monkeypatch, path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/my-model").mkdir(parents=True)
    (tmp_path / "models/my-model/config.json").touch()
    code, _, err = mixedq("explain", path, "--layer", "lm_head")
    assert code == 2 and "is not a folder" in err and "Did you mean 'my-model'?" in err and "Internet" not in err


@pytest.mark.parametrize(
    "block",
    [
        {"quant_method": "fp8", "fmt": "e3m4"},
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "gptq_v3"},
        {"quant_method": "modelopt", "quant_algo": "NVFP6"},
    ],
)
def test_no_other_number_format_is_suggested_for_a_checkpoints(mixedq, tmp_path, block):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": block}))
    code, _, err = mixedq("explain", tmp_path, "--layer", "model.layers.0.mlp.down_proj")
    assert code == 2 and list(block.values())[-1].lower() in err.lower() and "Did you mean" not in err
