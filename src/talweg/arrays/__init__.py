"""The NumPy front end: the same rules and kernels, for gradients that the caller computes."""
