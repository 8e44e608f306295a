# Every key and its default is in the schema (sft_app/config, listed in docs/config.md).
# A group's file lists the keys that belong to that choice. Copy one into your --config-dir to make your own.
defaults:
  - sft_app_schema
  - packing: bfd
  - trainer: auto
  - optimizer: adamw
  - scheduler: cosine
  - loss: null # cross-entropy
  - callbacks: null
  - logger: wandb
  - lora: none
  - retain: none
  - _self_
