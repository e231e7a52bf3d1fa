"""The vLLM side. Importing this package, or `explain`, imports neither torch nor vLLM."""
