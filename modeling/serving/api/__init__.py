"""One file for each protocol: it reads a request's body, and writes the answer whole or as events."""
