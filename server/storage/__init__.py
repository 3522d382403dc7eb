"""What the server keeps for each API key between requests: named states and past responses."""
