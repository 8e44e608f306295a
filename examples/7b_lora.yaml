# LoRA on a 7B model, for one or more GPUs of 24 GB. The rate, the step and the length are picked from the data.
#   sft-app profile examples/7b_lora.yaml data.path=my.jsonl profile.gpu=h100
#   sft-app train examples/7b_lora.yaml data.path=my.jsonl run_dir=runs/7b
defaults:
  - override /lora: default
  - override /callbacks: early_stopping

name: 7b_lora
model:
  name: Qwen/Qwen2.5-7B-Instruct
lora:
  rank: 32
checkpoint:
  every_minutes: 15
