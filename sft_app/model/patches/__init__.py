"""Replacements for parts of a decoder layer: the same function, with fewer copies and less kept for backward."""
