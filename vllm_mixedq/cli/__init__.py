"""The `mixedq` command."""
