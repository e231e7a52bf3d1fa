import logging
import subprocess
import sys

import pytest

from tests.support.engines import start_engine
from vllm_mixedq.host import activation, detect


def install_distribution(monkeypatch, folder, name, version, entry_points=""):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(folder)


def test_activates_with_no_switch(monkeypatch):
    monkeypatch.delenv("MIXEDQ_HOST")
    assert detect() == activation.PLATFORM_CLASS


def test_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("MIXEDQ_HOST", "off")
    assert detect() is None


@pytest.mark.parametrize(("node", "activates"), [("nvidia0", False), ("nvidiactl", True)])
def test_stays_out_beside_an_nvidia_device(monkeypatch, tmp_path, node, activates):
    (tmp_path / node).touch()
    monkeypatch.setattr(activation, "DEVICE_FOLDER", tmp_path)
    assert (detect() is not None) == activates


def test_stays_out_beside_another_platform_plugin(monkeypatch, tmp_path):
    install_distribution(monkeypatch, tmp_path, "npu", "1.0", "[vllm.platform_plugins]\nnpu = npu:detect\n")
    assert detect() is None


def test_stays_out_on_the_cpu_build(monkeypatch, tmp_path):
    install_distribution(monkeypatch, tmp_path, "vllm", "0.35.0+cpu")
    assert detect() is None


def test_entry_point_is_light():
    script = "import sys, vllm_mixedq.host; print(sorted({'torch', 'numpy', 'vllm'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_refuses_an_engine_that_did_not_ask_for_mixedq(monkeypatch, qwen3):
    monkeypatch.delenv("MIXEDQ_HOST")
    with pytest.raises(ValueError, match="--quantization mixedq or set MIXEDQ_HOST=on"), start_engine(qwen3):
        pass


def test_refuses_an_invalid_switch(monkeypatch, qwen3):
    monkeypatch.setenv("MIXEDQ_HOST", "1")
    assert detect() == activation.PLATFORM_CLASS
    with pytest.raises(ValueError, match="MIXEDQ_HOST=1 is not valid"), start_engine(qwen3):
        pass


def test_warns_once(monkeypatch, caplog, qwen3):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with start_engine(qwen3, model_impl="transformers"):
        pass
    warnings = {record for record in caplog.records if "No accelerator was found" in record.message}
    assert [record.levelname for record in warnings] == ["WARNING"]
