"""The kernels, and the op that runs them. Importing this package, or `machine`, imports no torch."""
