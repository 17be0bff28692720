"""What runs beside the GPU: checking and timing. The tuner starts it in a process of its own, since it needs torch."""
