# English-German image captions, for 22 epochs. The vocabulary, the shape and the optimizer follow from the corpus.
train: [multi30k/train.en, multi30k/train.de]
valid: [multi30k/val.en, multi30k/val.de]
out: runs/multi30k
steps: 5400
batch_tokens: 2048
valid_every: 1800
model: {dropout: 0.2}
decoding: {beam: 5}
