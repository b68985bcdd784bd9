"""Times, profiles and tunes models."""
