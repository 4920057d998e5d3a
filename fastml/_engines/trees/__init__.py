"""Decision trees: encoding, split search, growing, storing, predicting and pruning."""
