name: in_batch
