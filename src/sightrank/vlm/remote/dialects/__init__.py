"""The request format of each type of server. A label that a server doesn't return is NaN, never an estimate."""
