"""The Hugging Face Hub: calls that outlast a passing fault, and a model's files. No torch."""
