"""The autotuner: checks each kernel against the reference, times those that pass, caches the results, and chooses."""
