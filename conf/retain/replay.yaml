# Each step also trains toward the base model, on its own answers to general prompts.
method: replay
fraction: auto
path: null # the prompts that ship with the package
