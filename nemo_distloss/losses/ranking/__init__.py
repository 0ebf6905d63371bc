"""The contrastive losses on embeddings."""
