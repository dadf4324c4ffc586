"""Using a model without training it: decoding, evaluation and routing statistics."""
