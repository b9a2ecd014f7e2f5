# English-German image captions. The vocabulary, the shape and the optimizer follow from the corpus.
train: [multi30k/train.en, multi30k/train.de]
valid: [multi30k/val.en, multi30k/val.de]
out: runs/multi30k
steps: 4000
batch_tokens: 2048
decoding: {beam: 5}
