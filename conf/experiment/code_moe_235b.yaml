# @package _global_
# The data of code_7b_fsdp, on all weights of a 235B mixture of experts, on eight nodes of eight 80 GB GPUs.
defaults:
  - code_7b_fsdp

name: code_moe_235b
model:
  name: Qwen/Qwen3-235B-A22B-Instruct-2507
  offload_activations: true # larger micro-batches then fit, and each one gathers the experts from the other nodes
trainer:
  num_nodes: 8
  expert_parallel: 8
