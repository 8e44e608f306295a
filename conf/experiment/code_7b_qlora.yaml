# @package _global_
# code_7b_lora on 4-bit weights, for one 24 GB GPU with room to spare. Needs: pip install 'sft-app[qlora]'
defaults:
  - code_7b_lora
  - override /lora: qlora

name: code_7b_qlora
