# Needs the `mlflow` extra.
name: mlflow
project: null
send_text: false
