_target_: sft_app.model.losses.cross_entropy
