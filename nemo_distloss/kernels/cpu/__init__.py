"""The C++ kernels, which are compiled on first use."""
