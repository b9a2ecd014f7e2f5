# About 100 million words, a paragraph a line, for a GPU.
task: lm
train: wikitext-103/train.txt
valid: wikitext-103/validation.txt
out: runs/wikitext-103
preset: base
vocab: {size: 32000}
epochs: 4
batch_tokens: 32768
