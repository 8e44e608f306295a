# Validates and exports an exponential moving average of the trained weights.
ema:
  _target_: sft_app.EMA
  decay: 0.999 # at most; it starts lower, so that a short run is averaged over about its last tenth
