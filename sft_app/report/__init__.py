"""Terminal, HTML and W&B views."""
