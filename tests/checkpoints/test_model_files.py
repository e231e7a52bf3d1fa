"""A model's own files mean to us what they mean to Transformers and safetensors."""

import subprocess
import sys
from pathlib import Path

import pytest
from transformers import PretrainedConfig

from vllm_mixedq import CheckpointError
from vllm_mixedq.checkpoints.model_files import open_checkpoint, read_json

CONFIG = '{"name": "café", "hidden_size": 1, "hidden_size": 2, "limit": Infinity}'
FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoints/awq_int4_gemm"


def test_a_config_that_transformers_reads_has_the_same_values(tmp_path):
    (path := tmp_path / "config.json").write_text(CONFIG, "utf-8")
    theirs, _ = PretrainedConfig.get_config_dict(tmp_path)
    assert read_json(path).items() <= theirs.items()
    assert read_json(path)["hidden_size"] == 2
    assert not open_checkpoint(str(tmp_path), fetch_headers=False).is_quantized


@pytest.mark.parametrize(
    "content", [*map(CONFIG.encode, ("utf-16", "utf-16-le", "utf-8-sig", "latin-1")), b"", b'{"a": 1,}'], ids=range(6)
)
def test_a_config_that_transformers_refuses_is_refused(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(OSError, match="not a valid JSON file"):
        PretrainedConfig.get_config_dict(tmp_path)
    with pytest.raises(CheckpointError, match=r"config\.json: invalid JSON, or not plain UTF-8.*Restore"):
        open_checkpoint(str(tmp_path), fetch_headers=False)


def test_headers_are_read_with_no_torch():
    program = (
        "import sys; from vllm_mixedq.checkpoints.model_files import open_checkpoint\n"
        "print(bool(open_checkpoint(sys.argv[1], fetch_headers=False).tensors), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, FIXTURE], text=True).split() == ["True", "False"]
