name: constant
warmup_steps: null # or warmup_ratio; with neither, 3% of the run
warmup_ratio: null
