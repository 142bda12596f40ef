"""The playground: a page on which a network trains as you watch."""
