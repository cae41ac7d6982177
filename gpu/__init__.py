"""Checking the CUDA path: on a GPU machine without a network, and on a stand-in for a GPU."""
