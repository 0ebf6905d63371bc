"""Runs torch's CUDA host code, its allocator and Triton's compiler on a driver that runs no kernel."""
