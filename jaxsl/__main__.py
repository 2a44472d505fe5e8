"""`python -m jaxsl`."""

from jaxsl.cli.main import main

if __name__ == "__main__":
    main()
