# @package _global_
# The model and data of code_7b_fsdp, with LoRA on one GPU of 24 GB or more.
defaults:
  - code_7b_fsdp
  - override /trainer: auto
  - override /lora: default

name: code_7b_lora
trainer:
  devices: 1
  precision: auto
