"""From a conversation to tokens and their loss mask, through the chat template."""
