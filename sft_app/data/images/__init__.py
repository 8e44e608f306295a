"""Images: their files, and the model's processor, which turns them into tokens and pixel values."""
