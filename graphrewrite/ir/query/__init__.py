"""Read-only questions: the check, the printer, and facts about a node."""
