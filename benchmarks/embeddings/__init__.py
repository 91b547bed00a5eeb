"""Embeddings and reranking, beside sentence-transformers, ONNX Runtime and OpenVINO."""
