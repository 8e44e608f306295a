"""From a row to a conversation, a text or tokens."""
