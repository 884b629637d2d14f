"""The converters of the five scans."""
