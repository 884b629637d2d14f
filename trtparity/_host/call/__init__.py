"""The boundary between the model's call and Torch-TensorRT, whose engines see only tensors in and out."""
