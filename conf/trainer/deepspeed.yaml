# DeepSpeed's ZeRO, at trainer.zero_stage.
strategy: deepspeed
accelerator: auto
devices: null # the launcher's count, or every GPU
num_nodes: null
precision: auto # not 16-mixed
timeout_minutes: 30.0
