_target_: torch.optim.AdamW
lr: auto
weight_decay: 0.0
beta1: 0.9
beta2: 0.999
eps: 1.0e-8
max_grad_norm: 1.0
