"""Our use of vLLM is checked against its source, and a release that lacks something is refused by name."""

import subprocess
import sys
import zipfile

import pytest

from tests.support.processes import user_environment
from tests.support.releases import edited_vllm
from vllm_mixedq.engine.compat import releases
from vllm_mixedq.engine.compat.__main__ import main
from vllm_mixedq.engine.compat.checker.sources import Sources
from vllm_mixedq.engine.compat.checker.uses import OUR_PACKAGE, find_problems

LOADER = "model_executor/model_loader/default_loader.py"
NEW_VERSION = {"_version.py": (r"version = '.+'", "version = '0.99.0'")}
# A change of each kind, and what the report must say of it.
PLANTED = {
    "model_executor/layers/linear.py": (
        r"\bLinearBase\b",
        "BaseLinear",
        "no vllm.model_executor.layers.linear.LinearBase",
    ),
    LOADER: ("_prepare_weights", "_find_weights", "no DefaultModelLoader._prepare_weights"),
    "model_executor/model_loader/reload/layerwise.py": (
        "_skip_layerwise",
        "_no_layerwise",
        "no _skip_layerwise_reload",
    ),
    "model_executor/layers/fused_moe/oracle/nvfp4.py": (r"\ba13_scale\b", "a1_scale", "nvfp4_moe_quant_config fails"),
    "model_executor/layers/fused_moe/oracle/mxfp8.py": ("_BACKEND_NAME_MAP", "_NAMES", "mxfp8._BACKEND_NAME_MAP"),
    "_cpu_ops.py": ("def gumbel_sample_cpu", "def sample_cpu", "no vllm._cpu_ops.gumbel_sample_cpu"),
    "config/offload.py": ("offload_group_size", "group_size", "PrefetchOffloadConfig.offload_group_size"),
    "forward_context.py": (r"def set_forward_context\(", r"\g<0>a, b, c, ", "set_forward_context fails: missing"),
    "platforms/interface.py": (r"def validate_request\(\s*cls,", r"\g<0> caller,", "validate_request does not take"),
    "model_executor/layers/quantization/base_config.py": (
        r"    def get_kv_cache_dtype\(",
        "    @abstractmethod\n    def get_cache_type(",
        "MixedqConfig lacks the abstract method get_cache_type",
    ),
}


def test_the_installed_release_has_all_that_we_use():
    assert [str(problem) for problem in find_problems(Sources())] == []


@pytest.mark.slow
def test_each_kind_of_change_is_reported(tmp_path, capsys):
    assert main([str(edited_vllm(tmp_path, {file: edit[:2] for file, edit in PLANTED.items()}))]) == 1
    report = capsys.readouterr().out
    assert [expected for *_, expected in PLANTED.values() if expected not in report] == []
    assert "overrides nothing" not in report  # as it would, had the words under the copy's links not been read


def test_a_wheel_is_read_without_being_unpacked(tmp_path, capsys):
    with zipfile.ZipFile(tmp_path / "vllm.whl", "w") as wheel:
        wheel.writestr("vllm/__init__.py", "raise SystemExit")
        wheel.writestr("vllm/_version.py", "__version__ = version = '0.1.0'")
        wheel.writestr("vllm/logger.py", "def init_logger(name): ...")
    assert main([str(tmp_path / "vllm.whl")]) == 1
    report = capsys.readouterr().out
    assert "no vllm.config" in report and "vllm.logger" not in report and "vLLM 0.1.0" in report


def test_a_folder_with_no_vllm_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path)])
    assert "Give a wheel" in capsys.readouterr().err


@pytest.mark.parametrize("version", ["0.35.0", "0.36.2", "0.36.0+cpu", "0.37.0", "0.36.1rc1.dev7+g1", "0.350", "dev"])
def test_only_an_untested_release_is_warned_of_and_only_once(monkeypatch, log, version):
    from vllm_mixedq.engine.config import MixedqConfig

    monkeypatch.setattr("vllm.__version__", version)
    releases.check_release.cache_clear()
    MixedqConfig(), MixedqConfig()
    assert log.text.count(f"this is vLLM {version}.") == (version not in ("0.35.0", "0.36.2", "0.36.0+cpu"))


@pytest.mark.parametrize(
    ("quantization", "overrides", "count"),
    [(None, {"mixedq": "x.yaml"}, 1), (None, {}, 0), ("mixedq", {"mixedq": {}}, 0)],
)
def test_a_recipe_without_the_flag_gets_a_warning(qwen, log, quantization, overrides, count):
    from vllm.engine.arg_utils import EngineArgs

    config = EngineArgs(qwen, quantization=quantization, hf_overrides=overrides).create_engine_config()
    assert config.model_config.quantization == quantization
    assert log.text.count("no effect without --quantization mixedq") == count


START_BOTH = """
import sys
from tests.support.engines import generate, start_engine

with start_engine(sys.argv[1], skip_tokenizer_init=True, max_model_len=16) as llm:
    print("plain model:", len(generate(llm, [1, 2], max_tokens=3).outputs[0].token_ids), "tokens", flush=True)
with start_engine(sys.argv[1], skip_tokenizer_init=True, quantization="mixedq"):
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "prelude", "name"),
    [
        ({LOADER: ("_prepare_weights", "_find_weights")}, "", "DefaultModelLoader._prepare_weights"),
        ({}, "import sys; sys.modules['vllm_mixedq.engine.compat.compile_key'] = None", "compile_key"),
    ],
    ids=["a hook is renamed", "our config cannot be imported"],
)
def test_a_release_that_lacks_something_refuses_only_mixedq(qwen, tmp_path, edits, prelude, name):
    folder = edited_vllm(tmp_path, NEW_VERSION | edits)
    settings = {"MIXEDQ_HOST": "on", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    environment = user_environment(PYTHONPATH=f"{folder}:{OUR_PACKAGE.parent}", **settings)
    command = [sys.executable, "-c", prelude + START_BOTH, qwen]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    before, found, _ = result.stdout.partition("plain model: 3 tokens")
    assert found and "0.99" not in "".join(line for line in before.splitlines() if "WARNING" in line), result.stderr
    assert "cannot run on vLLM 0.99.0" in result.stderr and name in result.stderr.rpartition("cannot run on")[2]
