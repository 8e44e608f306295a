"""Predicts a run's lengths, packing, memory and cost, without loading any weights."""
