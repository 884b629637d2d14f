"""What stays in PyTorch though a converter would take it, and why."""
