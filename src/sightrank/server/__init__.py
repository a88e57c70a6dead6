"""The HTTP API for search and reranking, and the routes of its web page."""
