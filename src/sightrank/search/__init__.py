"""Search over files and directories: the index, the hybrid retriever, and the service that runs them."""
