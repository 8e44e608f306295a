"""From the config to files."""
