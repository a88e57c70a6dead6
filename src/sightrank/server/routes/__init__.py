"""One router for each group of routes. The endpoints' docstrings are their OpenAPI descriptions."""
