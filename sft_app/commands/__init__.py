"""One module per command: config in, a call, a printed result."""
