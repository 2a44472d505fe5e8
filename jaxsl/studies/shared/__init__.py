"""What every kind of study uses: grids, losses, sampling, and running the engine."""
