# Sharded within groups of ranks, and replicated across the groups.
strategy: hsdp
shard_size: null # a node's ranks
accelerator: auto
devices: null # the launcher's count, or every GPU
num_nodes: null
precision: auto # not 16-mixed
timeout_minutes: 30.0
