"""The csv data set: text -> grid of cells -> typed columns -> features."""
