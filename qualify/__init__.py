"""Tries every GPU path of sft_app on this machine. qualify/README.md describes the parts."""
