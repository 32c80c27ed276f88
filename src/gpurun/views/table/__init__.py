"""The table for a paper: a row for each setting, with means and deviations over its seeds."""
