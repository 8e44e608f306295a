# @package _global_
# The data of code_7b_fsdp, on all weights of a hybrid of gated delta nets and attention, on eight 80 GB GPUs.
# Fast only with its kernels: pip install 'sft-app[hybrid]'
defaults:
  - code_7b_fsdp

name: code_hybrid
model:
  name: Qwen/Qwen3.5-4B
