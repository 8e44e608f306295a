# Warm-up, a stable rate, and a linear decay at the end.
name: wsd
warmup_steps: null # or warmup_ratio; with neither, 3% of the run
warmup_ratio: null
decay_fraction: 0.2
min_lr_ratio: 0.1
