"""Compares each fast path with the unmodified model, on the user's device."""
