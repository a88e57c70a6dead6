"""The batched backend, which caches image embeddings and prefixes. Each model family adds an engine and a frontend."""
