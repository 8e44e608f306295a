"""The packed forward pass: batches, attention back ends and the loss. No Lightning, no Hydra."""
