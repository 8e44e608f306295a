# Needs the `tensorboard` extra.
name: tensorboard
send_text: false
