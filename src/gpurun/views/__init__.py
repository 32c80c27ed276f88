"""Tables, progress, plots and the HTML page."""
