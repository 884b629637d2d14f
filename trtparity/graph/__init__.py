"""What every package needs to know of an FX graph, each fact once."""
