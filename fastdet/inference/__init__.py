"""Resizing, batching, `optimize()` and CUDA graphs, for anything that has the methods of `protocol.Network`."""
