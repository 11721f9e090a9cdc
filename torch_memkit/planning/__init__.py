"""What to keep, recompute and offload. Pure: a step and a budget in, a checked plan out."""
