# AdamW with its two moments in 8 bits. Needs the `8bit` extra.
_target_: torchao.optim.AdamW8bit
lr: auto
weight_decay: 0.0
beta1: 0.9
beta2: 0.999
eps: 1.0e-8
max_grad_norm: 1.0
