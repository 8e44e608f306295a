# Every rank holds the whole model and optimizer.
strategy: ddp
accelerator: auto
devices: null # the launcher's count, or every GPU
num_nodes: null
precision: auto
timeout_minutes: 30.0
