"""Expert parallelism within a layer: each rank computes some of the experts, for the tokens of all."""
