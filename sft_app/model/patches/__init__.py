"""Faster or leaner ways to run parts of a model. Each is checked before step 1, and is dropped if it fails."""
