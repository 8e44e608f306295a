early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/loss
  mode: min
  patience: 3 # validations, one every trainer.val_every_steps
  min_delta: 0.0
