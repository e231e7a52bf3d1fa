"""`explain`, `tune` and `doctor`, which use the engine without serving."""
