# DeepSpeed's ZeRO. Stage 1 shards the optimizer's state, stage 2 also the gradients, and stage 3 also the weights.
strategy: deepspeed
zero_stage: 2
accelerator: auto
devices: null # the launcher's count, or every GPU
num_nodes: null
precision: auto # not 16-mixed
timeout_minutes: 30.0
