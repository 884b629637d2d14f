"""The caller's model and inputs, and the inputs that a check makes up from them."""
