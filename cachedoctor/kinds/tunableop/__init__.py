"""TunableOp's result files."""
