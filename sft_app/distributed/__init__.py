"""Ranks, their collectives, the device mesh and FSDP."""
