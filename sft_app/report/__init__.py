"""Terminal and HTML views of the commands' results."""
