"""A model's files: reading their tensors, and the fingerprints that key what is cached of them."""
