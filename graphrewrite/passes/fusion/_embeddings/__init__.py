"""What `fuse_embeddings` matches and builds."""
