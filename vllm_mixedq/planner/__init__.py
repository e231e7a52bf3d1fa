"""Measure what a recipe costs, find the best one for a budget, and write it out. Nothing here imports vLLM."""
