# One device alone, or DDP over several.
strategy: auto
accelerator: auto
devices: null # the launcher's count, or every GPU
num_nodes: null
precision: auto
timeout_minutes: 30.0
