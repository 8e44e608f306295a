# One sample in each row, beside others of a similar length.
strategy: bucket
