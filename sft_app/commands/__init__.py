"""One module per command. Each takes the config, calls the layers below and prints the result."""
