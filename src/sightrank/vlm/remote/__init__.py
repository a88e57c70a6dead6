"""The backend for a VLM on the user's model server. Nothing here imports torch."""
