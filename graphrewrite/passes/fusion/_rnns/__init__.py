"""What `fuse_rnns` matches and builds."""
