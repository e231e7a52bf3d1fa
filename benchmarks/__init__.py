"""Benchmarks. Each script answers one question; see docs/benchmarks.md."""
