"""YAML and JSON with line numbers, and the patterns that match layer names. Nothing here imports torch."""
