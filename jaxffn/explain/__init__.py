"""What a network's neurons and a table's columns do, as plain data."""
