"""Maps a job over replicate numbers in chunks and folds its outputs into mergeable tallies."""
