"""FX to FX. `trtparity.pipeline` has the order of the passes."""
