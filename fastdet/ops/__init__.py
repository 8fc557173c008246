"""Detection ops, each a CUDA kernel and a C++ kernel behind one torch op."""
