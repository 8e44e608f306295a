"""What `profile` found, in the terminal and as a page."""
