"""What a run stores: its folder and its checkpoints, and how it resumes from them."""
