"""Devices, ranks and FSDP2. The model knows of none of them."""
