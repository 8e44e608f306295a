"""The Hugging Face Hub: calls with retries, and a model's files. No torch."""
