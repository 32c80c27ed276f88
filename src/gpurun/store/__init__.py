"""Run folders: records, checkpoint files and locks. Opens a run without its plugins."""
