"""What the tests of the memory model share."""

import json
import shlex
from unittest import mock

from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_mixedq.documents.cache_values import cache_setting


def arguments_of(serve_line):
    """Return the model of a `vllm serve` line, and the arguments that its flags give, as vLLM's parser reads them."""
    vllm, serve, model, *flags = shlex.split(serve_line)
    assert (vllm, serve) == ("vllm", "serve")
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    defaults = vars(parser.parse_args([]))
    return model, {name: value for name, value in vars(parser.parse_args(flags)).items() if value != defaults[name]}


def recipe_with(types):
    """Return an inline recipe with 16-bit weights and these cache types."""
    return json.dumps({"weight": "none", "kv_cache": cache_setting(types)})


def inspecting_in_process():
    """vLLM would start a process to look at each model class."""
    return mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect())
