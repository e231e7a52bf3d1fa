"""Recipes, and the resolver that applies one to a checkpoint's layers. Nothing here imports torch."""
