"""One function a command, shared by the command line and the Python API."""
