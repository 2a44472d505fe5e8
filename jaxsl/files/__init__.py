"""The saved format: its table of names, its encoding, its migrations, and what two files must agree on."""
