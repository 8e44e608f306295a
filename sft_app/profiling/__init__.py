"""A run in advance, with no weights loaded."""
