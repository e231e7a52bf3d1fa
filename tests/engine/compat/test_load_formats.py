"""Every load format serves or is refused by name, and a loader that mixedq cannot follow is refused."""

import shutil
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading

from tests.support.mixedq import serve
from vllm_mixedq import UnsupportedError
from vllm_mixedq.engine.compat.model_loader import why_not_loadable
from vllm_mixedq.engine.compat.single_rank import single_rank

FORMATS = sorted(model_loader._LOAD_FORMAT_TO_MODEL_LOADER)
OPTIONS = {"tensorizer": {"tensorizer_config": {"tensorizer_uri": "model-rank-%03d.tensors"}}}
PACKAGES = {
    "fastsafetensors": "fastsafetensors",
    "instanttensor": "instanttensor",
    "runai_streamer": "runai_model_streamer",
}


@pytest.fixture(scope="module")
def in_every_format(qwen, tmp_path_factory):
    folder = shutil.copytree(qwen, tmp_path_factory.mktemp("formats") / "model")
    # NumPy, which `npcache` goes through, has no bfloat16.
    tensors = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in ("pytorch_model.bin", "model.pt"):
        torch.save(tensors, folder / name)
    return folder


@pytest.fixture(scope="module")
def expected(qwen):
    return loaded_weight(qwen, "auto")


def config_of(folder):
    overrides = {"mixedq": {"weight": "int8_channel"}}
    arguments = EngineArgs(str(folder), quantization="mixedq", hf_overrides=overrides, skip_tokenizer_init=True)
    return arguments.create_engine_config()


def loaded_weight(folder, name):
    config = config_of(folder)
    with single_rank(config), set_current_vllm_config(config):
        model = get_model_loader(LoadConfig(load_format=name)).load_model(config, config.model_config)
    layer = model.model.layers[0].self_attn.qkv_proj
    return layer.quant_method.dequantize_weight(layer)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_loads_or_is_refused_by_name(in_every_format, expected, tmp_path, name):
    load_config = LoadConfig(load_format=name, model_loader_extra_config=OPTIONS.get(name, {}))
    if why_not_loadable(load_config):
        # Some of these loaders start by calling on another process, so only the model's construction is run.
        loader = object.__new__(model_loader.get_model_loader_cls(load_config))
        loader.load_config, config = load_config, config_of(in_every_format)
        with single_rank(config), pytest.raises(UnsupportedError, match=f"--load-format {name} .* original checkpoint"):
            loader.create_model(config, config.model_config)
        return
    if name in PACKAGES and not (find_spec(PACKAGES[name]) and torch.cuda.is_available()):
        pytest.skip(f"needs {PACKAGES[name]} and a GPU")
    folder = shutil.copytree(in_every_format, tmp_path / "model")
    if name == "mistral":
        (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    weight = loaded_weight(folder, name)
    assert weight.shape == expected.shape and torch.equal(weight, expected) == (name != "dummy")


def test_an_engine_refuses_saved_shards_without_calling_them_damaged(qwen):
    with pytest.raises(UnsupportedError, match="--load-format auto"), serve(qwen, load_format="sharded_state"):
        pass


class BuildsElsewhere(DefaultModelLoader):
    def load_model(self, vllm_config, **options):
        return initialize_model(vllm_config)


class LoadsByItself(DefaultModelLoader):
    def load_model(self, vllm_config, model_config, prefix=""):
        model = self.create_model(vllm_config, model_config)
        model.load_weights(self.get_all_weights(model_config, model))
        process_weights_after_loading(model, model_config, torch.device("cpu"))


class NeverTracks(DefaultModelLoader):
    def load_weights(self, model, model_config):
        model.load_weights(self.get_all_weights(model_config, model))


@pytest.mark.parametrize(
    ("loader_class", "cause"),
    [(BuildsElsewhere, "load_model"), (LoadsByItself, "load_weights"), (NeverTracks, "track_weights_loading")],
)
def test_a_loader_that_escapes_a_check_is_refused(qwen, loader_class, cause):
    config, loader = config_of(qwen), loader_class(LoadConfig())
    refusal = pytest.raises(UnsupportedError, match=f"cannot check this model's tensors.*`{cause}`")
    with single_rank(config), set_current_vllm_config(config), refusal:
        loader.load_model(vllm_config=config, model_config=config.model_config)
