"""Passes that add what a deployed model needs: image decoding, labels and warm-up requests."""
