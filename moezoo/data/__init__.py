"""From files to packed batches. All that a tokenizing worker imports is free of torch."""
