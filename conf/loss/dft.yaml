# Each token's cross-entropy, weighted by its detached probability.
_target_: sft_app.model.losses.dft
