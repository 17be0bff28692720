"""Weight gradients on tensor cores, over raw rows of positions."""
