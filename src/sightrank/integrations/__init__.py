"""Components for RAG frameworks. Each needs its extra."""
