"""Run test files on a pretend GPU. vLLM fixes its platform at import, so each SM needs a process of its own."""

import functools
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.pretend_gpu import environment_with_stub_driver


@functools.cache
def _results(sm, files):
    """Return the JUnit records of each file's tests, by the file's stem, and the end of what pytest printed."""
    with tempfile.TemporaryDirectory() as name:
        report = Path(name, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *files]
        environment = environment_with_stub_driver(Path(name)) | {"PRETEND_SM": str(sm)}
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        output = run.stdout[-10_000:] + run.stderr[-2_000:]
        assert run.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), output
        records = defaultdict(list)
        for record in ElementTree.parse(report).iter("testcase"):
            records[record.get("classname").rpartition(".")[2]].append(record)
    return records, output


def check_on_pretend_gpu(sm, file, together_with=()):
    """Fail with the file's own failures, and skip if all of its tests did. Files that run together share a process."""
    records, output = _results(sm, tuple(sorted({file, *together_with})))
    assert records[file.stem], f"{file.name} has no tests that ran:\n{output}"
    failures = [
        f"{record.get('name')}\n{problem.text[-3000:]}"
        for record in records[file.stem]
        for problem in (*record.iter("failure"), *record.iter("error"))
    ]
    if failures:
        pytest.fail(f"{len(failures)} tests of {file.name} fail as SM{sm}:\n\n" + "\n\n".join(failures[:8]), False)
    skips = [record.find("skipped") for record in records[file.stem]]
    if None not in skips:
        pytest.skip(skips[0].get("message"))
