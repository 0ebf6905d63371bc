name: hard_negative
