# @package _global_
# Functions and docstrings from the running interpreter's standard library, sized for two CPU cores.
# data.sources.stdlib.path=FOLDER trains on your own Python files.
name: code_sft
data:
  sources:
    stdlib:
      kind: python
  max_length: 1024
  val_max_samples: 24
batch:
  tokens_per_step: 2048
  tokens_per_micro_batch: 2048
  length_buckets: [128, 256, 512]
trainer:
  max_steps: 16
