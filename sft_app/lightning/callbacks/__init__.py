"""Work that happens around optimizer steps."""
