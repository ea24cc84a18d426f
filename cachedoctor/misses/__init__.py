"""`why`: the reason for each compile."""
