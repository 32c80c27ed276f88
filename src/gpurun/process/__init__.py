"""What a run needs of its process: its context, ranks, signals, workers and error messages."""
