"""DetFill in PyTorch: what detfill is checked and timed against."""
