"""What is carried to a machine with no network: Humming, and the first ptxas without the `wgmma` fault."""

import hashlib
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu import BUILD_FOLDER, ROOT

FOLDER = ROOT / ".baselines"
HUMMING, NVCC = "humming-kernels==0.1.20", "nvidia-cuda-nvcc==13.3.*"
_PTXAS = "ptxas.xz"
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64")


class Unpacked(NamedTuple):
    packages: list[Path]
    """Folders for `PYTHONPATH`."""
    ptxas: Path | None


def pack(folder: Path) -> list[Path]:
    """Fill the folder for an x86-64 machine, and return its files."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        command = [*_pip(), "download", "-q", "--no-deps", "--only-binary=:all:", "-d", name, HUMMING, NVCC]
        if subprocess.run([*command, *(f"--platform={tag}" for tag in _PLATFORMS)]).returncode:
            raise OSError(f"pip could not download {HUMMING} and {NVCC}. Run --pack where pip reaches an index.")
        (nvcc,) = scratch.glob("nvidia_cuda_nvcc-*.whl")
        with zipfile.ZipFile(nvcc) as wheel:
            (member,) = (member for member in wheel.namelist() if member.endswith("/bin/ptxas"))
            (scratch / _PTXAS).write_bytes(lzma.compress(wheel.read(member), preset=1))
        nvcc.unlink()
        return [file.replace(folder / file.name) for file in sorted(scratch.iterdir())]


def unpack(folder: Path, into: Path = BUILD_FOLDER) -> Unpacked:
    """Unpack every wheel of the folder, and its ptxas. Nothing is installed."""
    packages = [_once(wheel, into, _unzip) for wheel in sorted(folder.glob("*.whl"))]
    archive = folder / _PTXAS
    return Unpacked(packages, _once(archive, into, _decompress) / "ptxas" if archive.exists() else None)


def _pip() -> list[str]:
    """An environment that uv made has no pip of its own."""
    for python in filter(None, [sys.executable, getattr(sys, "_base_executable", None), shutil.which("python3")]):
        if subprocess.run([python, "-m", "pip", "--version"], capture_output=True).returncode == 0:
            return [python, "-m", "pip"]
    raise OSError("--pack needs pip, and no Python here has it. Run `python -m ensurepip`.")


def _once(archive: Path, into: Path, extract: Callable[[Path, Path], None]) -> Path:
    target = into / f"{archive.stem}-{hashlib.sha256(archive.read_bytes()).hexdigest()[:12]}"
    if not target.exists():
        into.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=into) as scratch:
            unfinished = Path(scratch, "unpacked")
            unfinished.mkdir()
            try:
                extract(archive, unfinished)
            except (zipfile.BadZipFile, lzma.LZMAError) as reason:
                raise OSError(f"{archive} is damaged ({reason}). Remove it, and run --pack again.") from None
            unfinished.rename(target)
    return target


def _unzip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as wheel:
        for member in wheel.infolist():
            path = wheel.extract(member, folder)
            # zipfile drops permissions, and Humming runs a program that is in its wheel.
            if member.external_attr >> 16 & 0o100:
                os.chmod(path, 0o755)


def _decompress(archive: Path, folder: Path) -> None:
    (folder / "ptxas").write_bytes(lzma.decompress(archive.read_bytes()))
    (folder / "ptxas").chmod(0o755)
