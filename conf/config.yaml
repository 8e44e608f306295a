# Every key and its default is in the schema (sft_app/config, listed in docs/config.md).
defaults:
  - schema
  - packing: bfd
  - trainer: auto
  - scheduler: cosine
  - logger: wandb
  - lora: none
  - _self_
