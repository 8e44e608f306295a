# A full fine-tune.
enabled: false
