"""Times jaxsl's public calls beside their peers. Run `python -m benchmarks --help`."""
