"""Compiles, runs and saves engines, with a GPU or with the evaluator in their place."""
