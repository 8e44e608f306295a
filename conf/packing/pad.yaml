# One sample in each row, padded.
strategy: pad
