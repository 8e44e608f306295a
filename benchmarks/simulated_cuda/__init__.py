"""A simulated H100, on which tensors have a shape and a device but no values. See benchmarks/README.md.

It changes torch for the whole process. So start one for it, and call `guard.load()` before anything imports torch.
"""
