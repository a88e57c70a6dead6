"""The vision-language model (VLM) behind the `Backend` protocol, which maps prompts to log-probabilities."""
