# @package _global_
# The data of code_7b_fsdp, on all weights of a 30B mixture of experts, on one or more nodes of eight 80 GB GPUs.
defaults:
  - code_7b_fsdp

name: code_moe
model:
  name: Qwen/Qwen3-Coder-30B-A3B-Instruct
