name: cosine
warmup_steps: null # or warmup_ratio; with neither, 3% of the run
warmup_ratio: null
min_lr_ratio: 0.1
