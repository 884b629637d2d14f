"""A module per source library. None of them imports its library."""
