"""The options of Marian 1.12, and some of earlier versions, that are not turned into settings."""

from seqsmith.compat.flags import Flags, by_name
from seqsmith.convert.marian.options import UNSUPPORTED

_BASE: Flags = {
    "type": "transformer",
    "enc-depth": 6,
    "dec-depth": 6,
    "dim-emb": 512,
    "tied-embeddings-all": True,
    "transformer-heads": 8,
    "transformer-dim-ffn": 2048,
    "transformer-ffn-activation": "relu",
    "transformer-preprocess": "",
    "transformer-postprocess": "dan",
    "transformer-dropout": 0.1,
    "max-length": 100,
    "workspace": 9500,
    "mini-batch": 1000,
    "mini-batch-fit": True,
    "optimizer-params": ["0.9", "0.98", "1e-09"],
    "learn-rate": 3e-4,
    "lr-warmup": "16000",
    "lr-decay-inv-sqrt": ["16000"],
    "label-smoothing": 0.1,
    "clip-norm": 0.0,
    "exponential-smoothing": 1e-4,
    "beam-size": 8,
    "normalize": 1.0,
}
_BIG: Flags = {
    **_BASE,
    "dim-emb": 1024,
    "transformer-heads": 16,
    "transformer-dim-ffn": 4096,
    "workspace": 13_000,
    "optimizer-params": ["0.9", "0.998", "1e-09"],
    "learn-rate": 2e-4,
    "lr-warmup": "8000",
    "lr-decay-inv-sqrt": ["8000"],
}
_PRE_NORM = {"transformer-preprocess": "n", "transformer-postprocess": "da", "transformer-postprocess-top": "n"}
# What each value of --task stands for, less the options that have no effect here.
TASKS = {
    "transformer-base": _BASE,
    "transformer-big": _BIG,
    "transformer-base-prenorm": _BASE | _PRE_NORM,
    "transformer-big-prenorm": _BIG | _PRE_NORM,
}

# Options that are accepted with any value, and why they have no effect here.
NO_EFFECT = {
    "maxi-batch maxi-batch-sort": "batches have no padding, so nothing needs sorting",
    "mini-batch-fit-step mini-batch-round-up": "batches are sized in tokens",
    "shuffle no-shuffle shuffle-in-ram tempdir sqlite sqlite-drop data-threads": (
        "the corpus is tokenised once, and always shuffled as it is read from a memory map"
    ),
    "valid-mini-batch": "validation sizes its own batches",
    "cost-type disp-label-counts disp-first log-level log-time-zone quiet stat-freq gradient-norm-average-window": (
        "the logs have one form"
    ),
    "quiet-translation quiet-validation": "translations never go to the log",
    "sync-sgd": "updates are always synchronous",
    "sharding sync-freq no-nccl num-devices multi-node-overlap": "PyTorch shares the work among the devices",
    "normalize-gradient": "the gradient is always a mean over tokens",
    "cost-scaling check-nan check-gradient-nan throw-on-divergence fp16-fallback-to-fp32 custom-fallbacks": (
        "the loss is scaled as it needs, an update that is not finite is skipped, and a run that diverges stops"
    ),
    "sigterm overwrite-checkpoint": "the run folder always has the latest checkpoints, and a signal saves one",
    "no-restore-corpus no-optimizer-reload valid-reset-stalled valid-reset-all": (
        "a run resumes exactly as it was, and a model from Marian brings only its weights and its count of updates"
    ),
    "sentencepiece-max-lines": "a vocabulary is learnt from a sample of our own size",
    "transformer-train-position-embeddings": "Marian's transformer ignores it too",
    "shortlist output-approx-knn skip-cost optimize gemm-type gemm-precision quantize-range model-mmap": (
        "decoding takes no shortcuts, and computes the whole model"
    ),
    "version authors cite build-info": "this is not Marian itself",
    "dim-rnn enc-type enc-cell enc-cell-depth dec-cell dec-cell-base-depth dec-cell-high-depth skip "
    "layer-normalization dropout-rnn transformer-rnn-projection": "the model has no recurrent layers",
    "transformer-dim-aan transformer-aan-depth transformer-aan-activation transformer-aan-nogate "
    "transformer-alibi-shift transformer-alibi-trainable separator-symbol factors-dim-emb factors-combine "
    "factor-weight bert-mask-symbol bert-sep-symbol bert-class-symbol bert-masking-fraction bert-type-vocab-size "
    "bert-train-type-embeddings comet-final-sigmoid comet-stop-grad comet-mix comet-mix-norm comet-pool comet-dropout "
    "comet-mix-transformation comet-mixup comet-mixup-reg comet-augment-bad comet-pooler-ffn comet-use-separator "
    "ulr-query-vectors ulr-keys-vectors ulr-trainable-transformation ulr-dim-emb ulr-dropout "
    "ulr-softmax-temperature": "the model is a plain transformer",
    "guided-alignment-cost guided-alignment-weight transformer-guided-alignment-layer multi-loss-type "
    "data-weighting-type embedding-normalization lr-decay-strategy lr-decay-start lr-decay-freq "
    "lr-decay-reset-optimizer lr-decay-repeat-warmup quantize-optimization-steps quantize-log-based quantize-biases "
    "grad-dropping-momentum grad-dropping-warmup batch-normal-words": "the feature that they adjust is off",
}

# Options that would change the result in a way that is not supported, each with the value at which it changes nothing.
NEUTRAL: Flags = UNSUPPORTED | by_name(
    {
        "best-deep alibi lemma-dependency transformer-depth-scaling comet-prepend-zero special-vocab": False,
        "input-reorder input-join-fields no-spm-encode all-caps-every english-title-case-every": False,
        "dropout-src dropout-trg data-weighting unlikelihood-loss train-embedder-rank quantize-bits": False,
        "embedding-vectors embedding-fix-src embedding-fix-trg exponential-smoothing-replace-freq": False,
        "mini-batch-words-ref mini-batch-warmup mini-batch-track-lr batch-flexible-lr": False,
        "lr-decay lr-warmup-start-rate lr-warmup-at-reload early-stopping-epsilon": False,
        "dynamic-gradient-scaling normalize-gradient-by-ratio grad-dropping-rate clip-gemm multi-node": False,
        "word-penalty n-best word-scores alignment allow-special force-decode output-sampling no-spm-decode": False,
        "ignore-model-config dump-config encryption-key-path tsv": False,
        "weights mini-batch-overstuff mini-batch-understuff": 1,
        "tsv-fields": 0,
        "guided-alignment": "none",
        "input-types": "sequence",
        "logical-epoch": ["1e", "0"],
        "optimizer": "adam",
    }
)
