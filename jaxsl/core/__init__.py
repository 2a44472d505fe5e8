"""What every layer shares: argument checks, users' data as arrays, and pytree edits."""
