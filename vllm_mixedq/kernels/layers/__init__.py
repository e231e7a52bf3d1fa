"""The packed weight that linear layers, experts and embeddings are made of, and its ops."""
