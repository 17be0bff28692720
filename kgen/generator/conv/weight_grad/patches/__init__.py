"""Weight gradients on tensor cores, over rectangles of positions."""
