"""The command line. A command takes the options that its Python function has as keywords."""
