"""Row statistics of a softmax and their gradient, on three backends. Internal."""
