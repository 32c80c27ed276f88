"""Using a trained run: loading its model, predicting and exporting."""
