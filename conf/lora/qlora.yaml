# @package _global_
# LoRA on base weights in 4 bits. Needs: pip install 'sft-app[qlora]'
lora:
  enabled: true
  rank: 16
  alpha: 32.0
  dropout: 0.0
  target_modules: null # every linear layer and expert, but the head
model:
  quantize: nf4
