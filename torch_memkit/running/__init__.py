"""`torch-memkit run`."""
