# @package _global_
# Full fine-tuning of a 7B code model, sharded over the eight 80 GB GPUs of one node.
defaults:
  - override /trainer: fsdp

name: code_7b_fsdp
model:
  name: Qwen/Qwen2.5-Coder-7B-Instruct
data:
  sources:
    oss_instruct:
      path: ise-uiuc/Magicoder-OSS-Instruct-75K
      columns: { prompt: problem, response: solution }
    evol_instruct:
      path: ise-uiuc/Magicoder-Evol-Instruct-110K
      columns: { prompt: instruction, response: response }
trainer:
  devices: 8
  precision: bf16-mixed
