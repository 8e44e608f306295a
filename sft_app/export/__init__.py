"""From a checkpoint to a Hugging Face folder, in one CPU process."""
