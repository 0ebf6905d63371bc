seq_length: null  # records stay whole, up to the model's own limit
