"""The learner, its batches and metrics, and the loop. Nothing here prints or opens a file."""
