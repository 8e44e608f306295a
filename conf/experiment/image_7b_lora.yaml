# @package _global_
# LoRA on Qwen2.5-VL-7B with LLaVA's visual instructions, on one GPU of 40 GB or more. It needs the `vision` extra.
defaults:
  - override /lora: default

name: image_7b_lora
model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  processor_args:
    max_pixels: 802816  # 1,024 tokens
data:
  path: HuggingFaceH4/llava-instruct-mix-vsft
trainer:
  devices: 1
