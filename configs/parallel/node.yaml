# Eight GPUs, for a model of about 8B parameters on long sequences.
dp: 2
tp: 2
cp: 2
sequence_parallel: true
