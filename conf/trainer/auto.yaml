# One device alone. Over several, DDP, or sharding where memory or speed calls for it.
strategy: auto
accelerator: auto
devices: null # the launcher's count, or every GPU
num_nodes: null
precision: auto
timeout_minutes: 30.0
