import os
import sys
from unittest import mock

import pytest

from vllm_mixedq.cli.main import main


@pytest.fixture
def mixedq(capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mixedq", *map(str, arguments)])
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
