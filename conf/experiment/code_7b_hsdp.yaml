# @package _global_
# code_7b_fsdp on two to four nodes of eight GPUs: sharded within a node, replicated across nodes.
# The launcher sets the node count. On more nodes, raise batch.tokens_per_step with it.
defaults:
  - code_7b_fsdp
  - override /trainer: hsdp

name: code_7b_hsdp
batch:
  tokens_per_step: 524288 # 16,384 for each of 32 GPUs
