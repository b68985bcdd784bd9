"""What a subgraph computes: linear forms and formulas."""
