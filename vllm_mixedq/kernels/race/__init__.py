"""Check each kernel against the reference, time the ones that pass, remember the results, and choose."""
