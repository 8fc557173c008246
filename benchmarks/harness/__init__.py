"""What the benchmark scripts share: timing, memory, inputs, checks and reports."""
