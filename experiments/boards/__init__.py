"""The boards that experiments/leaderboard.py makes."""
