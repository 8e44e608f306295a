"""The layers of a hybrid model that mix tokens by other means than our attention, kept within each sample."""
