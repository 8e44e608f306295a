# As bfd, and a sample over data.max_length is cut into pieces.
strategy: bfd_split
allow_split: false # set it to true to accept the cuts
share_prefixes: auto
require: false
