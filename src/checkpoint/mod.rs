//! Weight files: PyTorch's, safetensors, and the built-in model.
