"""Tries every GPU path of sft_app on this machine. docs/gpu.md describes the parts."""
