"""The cuda backend: `facts` gathers, `causes` judges, `graphs` captures."""
