"""Turns a checkpoint into a Hugging Face model folder, in one CPU process."""
