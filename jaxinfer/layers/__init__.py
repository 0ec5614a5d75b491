"""The parts that model families share. Modules hold weights; all else arrives as arguments."""
