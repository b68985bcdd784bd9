"""Passes that do arithmetic ahead of time, or put it in a cheaper form."""
