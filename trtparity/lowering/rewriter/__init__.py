"""The graph editor, the recorder, and the driver that applies the rules with them."""
