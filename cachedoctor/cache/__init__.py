"""A read-only model of Triton, Inductor, vLLM and TunableOp files."""
