"""A checkpoint as it is stored: its tensors, their names on disk, and their quantization."""
