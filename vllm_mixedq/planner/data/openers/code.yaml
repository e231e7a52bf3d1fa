python:
  - |-
    """<<Task>>.

    This module is used by <<program>>.
    """

    from __future__ import annotations

    import
  - |-
    class <<Program>>Error(Exception):
        pass


    class <<Program>>:
        """<<Task>>."""

        def __init__(self,
  - |2-
            # <<Task>>.
            try:
                value = self._<<cache|options|state>>[key]
            except KeyError:
  - "import numpy as np\nimport <<torch|pandas as pd|scipy.linalg>>\n\n\n# <<Task>>\ndef"
  - |-
    def _<<program>>(source, target=None, *, strict=False):
        """<<Task>>.

        Args:
            source:
  - "import pytest\n\nfrom <<program>> import core\n\n\n@pytest.mark.parametrize("
  - "#!/usr/bin/env python3\n# <<Task>>.\nimport argparse\nimport re\nimport sys\n\n__all__ = ["
  - |2-
        def __repr__(self):
            return "%s(%r)" % (self.__class__.__name__, self._<<program>>)

        @property
        def
  - "from <<fastapi import FastAPI|django.db import models|flask import Flask, request>>\n\n# <<Task>>\n"
  - "import asyncio\nfrom dataclasses import dataclass\n\n\nasync def <<program>>(items: list[str]) -> dict[str, int]:\n    # <<Task>>\n"
  - |-
    def <<program>>(data, start=0, end=None):
        if not isinstance(data, (bytes, str)):
            raise TypeError(f"expected <<text|a buffer|a sequence>>, not {type(data).__name__}")
        while

code:
  - "// <<Task>>.\nconst express = require('express');\n\nasync function"
  - "#include <errno.h>\n#include <string.h>\n\n/* <<Task>>. Returns 0, or -1 on error. */\nint <<program>>_run(const char *"
  - "# docker-compose.yml for <<program>>\nservices:\n  <<web|db|worker>>:\n    image:"
  - "use std::collections::HashMap;\n\n/// <<Task>>.\npub fn"
  - "-- <<Task>>\nCREATE TABLE <<customers|events|products>> (\n    id"
  - "package com.<<program>>.service;\n\nimport java.util.List;\n\n// <<Task>>\npublic final class"
  - "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n  <title><<Topic>></title>\n"
  - "// Package <<program>> helps to <<task>>.\npackage <<program>>\n\nimport (\n\t\""
  - "#!/usr/bin/env bash\nset -euo pipefail\n\n# <<program>>: <<task>>\nusage() {"
  - "import React, { useState } from 'react';\n\n// <<Task>>\ninterface Props {"
  - "{\n  \"name\": \"<<program>>\",\n  \"description\": \"<<Task>>\",\n  \""
  - "#include <memory>\n#include <vector>\n\nnamespace <<program>> {\n\n// <<Task>>.\ntemplate <typename T>"
  - "using System;\nusing System.Linq;\n\nnamespace <<Program>>\n{\n    /// <summary><<Task>>.</summary>\n    public"
  - "\\documentclass{article}\n\\usepackage{amsmath}\n\\title{<<Topic>>}\n\\begin{document}\n"
  - "<?php\n\n// <<Task>>\nclass <<Program>>Controller\n{\n    public function"
  - "diff --git a/src/<<program>>.c b/src/<<program>>.c\n--- a/src/<<program>>.c\n+++ b/src/<<program>>.c\n@@ -<<number>>,7"
  - "# <<Task>>\nmodule <<Program>>\n  class Base\n    attr_reader :"
  - "/* <<program>>: layout */\n.<<header|card|sidebar>> {\n  display:"
  - "# Makefile for <<program>>\nCC ?= gcc\nCFLAGS"
  - "import Foundation\n\n/// <<Task>>.\nstruct"
  - "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<project name=\"<<program>>\">\n  <"
  - "# <<Topic>>: analysis\nlibrary(dplyr)\nlibrary(ggplot2)\n\ndata <-"
  - "2023-04-11 09:<<number>>:07 INFO  <<program>>[<<year>>]: listening on port 8080\n2023-04-11"
  - "package <<program>>\n\n// <<Task>>\ndata class"
  - "[package]\nname = \"<<program>>\"\nversion = \"0.<<day>>.1\"\n"
  - "-- | <<Task>>.\nmodule <<Program>> where\n\nimport qualified Data.Map as Map\n\n"
  - "id,city,date,amount,status\n<<number>>,<<city>>,2022-03-14,<<year>>.50,paid\n"
  - "// <<program>>.cu\n__global__ void <<reduce|scale|histogram>>_kernel(const float*"
  - "# Image for <<program>>\nFROM <<python:3.12-slim|node:20|debian:bookworm>>\n\nRUN"
  - "-- <<Task>>\nlocal M = {}\n\nfunction M."
  - "resource \"aws_<<instance|s3_bucket|iam_role>>\" \"<<program>>\" {\n"
  - "; <<program>>.asm\nsection .text\nglobal _start\n\n_start:\n    mov"
  - "#!/usr/bin/perl\nuse strict;\nuse warnings;\n\n# <<Task>>\nsub"
