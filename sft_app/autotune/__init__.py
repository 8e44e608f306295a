"""Picks the settings that change only speed and memory, from estimates that need no weights."""
