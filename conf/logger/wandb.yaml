name: wandb
project: null # WANDB_PROJECT, or sft-app
entity: null # WANDB_ENTITY, or your account's
send_text: false
