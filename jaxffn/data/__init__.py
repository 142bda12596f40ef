"""From a Table to the numbers that a network sees."""
