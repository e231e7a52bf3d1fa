"""A Transformers model that runs one decoder layer at a time."""
