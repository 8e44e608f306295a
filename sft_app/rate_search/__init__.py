"""`tune`: finds the learning rate, with trials that are ordinary runs."""
