"""What raises in eager: an index that is out of range, and the model's own assertions."""
