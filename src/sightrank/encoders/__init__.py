"""The text encoder, the image encoder and the cross-encoder: small models that compute embeddings or scores."""
