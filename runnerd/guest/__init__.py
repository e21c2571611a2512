"""All that runs inside the sandbox. Python 3.9's standard library and relative imports only."""
