"""The table data set: a file -> grid of cells -> typed columns -> features."""
