"""From a config to a model with its weights: loading, quantizing, adapters, and what is trained."""
