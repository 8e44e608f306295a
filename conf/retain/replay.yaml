# Each step also trains toward the base model, on its own answers to general prompts.
method: replay
fraction: 0.2
path: null # the prompts that ship with the package
