"""What one training step does, as plain data: its operators, its buffers, and the memory of its backward pass."""
