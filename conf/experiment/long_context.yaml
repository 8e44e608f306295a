# @package _global_
# Samples of up to 262,144 tokens, each split over the eight 80 GB GPUs of one node. Add data.path=FILE.
defaults:
  - override /trainer: fsdp

name: long_context
model:
  name: Qwen/Qwen2.5-7B-Instruct-1M
data:
  val_max_samples: 32
trainer:
  devices: 8
  context_parallel: 8
  precision: bf16-mixed
checkpoint:
  background: true
