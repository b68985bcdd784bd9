"""Models, reports and passes as people see them."""
