"""What a run stores: its folder, its checkpoints and its export, and how it resumes from them."""
