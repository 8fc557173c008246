"""The other side of each comparison: ordinary PyTorch, torchvision and MMDetection. No fastdet op runs here."""
