"""The compile tries each distinct node's conversion on the evaluator. One that is wrong stays in PyTorch."""
