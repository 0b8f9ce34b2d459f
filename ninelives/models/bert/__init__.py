"""BERT, RoBERTa and XLM-RoBERTa: encoders for embeddings and for reranking."""
