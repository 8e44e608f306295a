"""Files to conversations to a tokenized corpus. No torch."""
