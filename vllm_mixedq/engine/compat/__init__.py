"""What the plugin needs of a vLLM release, and what happens when a release lacks it."""
