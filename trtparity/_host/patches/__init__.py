"""What `enable` changes in Torch-TensorRT, a file for each. Each is a context that undoes itself."""
