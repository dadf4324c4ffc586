"""What works on these machines, how fast, and what to do about the rest."""
