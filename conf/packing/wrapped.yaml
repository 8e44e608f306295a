# One stream of samples, cut wherever a pack ends.
strategy: wrapped
allow_split: false # set it to true to accept the cuts
share_prefixes: auto
require: false
