"""Embeddings, reranking, classification and transcription over HTTP."""
