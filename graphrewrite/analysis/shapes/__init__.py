"""Static shapes, symbolic sizes, and what ops do to axes."""
