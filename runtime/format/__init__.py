"""What an exported file holds: its graph's declarations, its metadata and its signature."""
