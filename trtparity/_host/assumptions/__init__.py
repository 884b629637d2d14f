"""What `torch.export` assumed of the sizes, and which of it a compiled module must test on each call."""
