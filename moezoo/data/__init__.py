"""From a file to batches: records, then examples of tokens and labels, then steps."""
