"""FX to FX. `trtparity.lowering.pipeline` has the order of the passes."""
