"""Sublayers that mix tokens with each other. Each is one file, and a line in `nn.decoder.SUBLAYERS`."""
