"""Everything that is split over the vocabulary. The public names are in ``nemo_distloss`` itself."""
