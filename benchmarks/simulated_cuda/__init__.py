"""A simulated H100, on which tensors have a shape and a device but no values. See docs/simulation.md.

It changes torch for the whole process. So start one for it, and call `guard.load()` before anything imports torch.
"""
