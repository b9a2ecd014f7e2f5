"""Prints the device's matrix rate, and the operations that training takes for each target token."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from seqsmith.api import read_request
from seqsmith.data.dataset import Loader
from seqsmith.model.transformer import Transformer
from seqsmith.training.check import training_operations
from seqsmith.training.plan import plan_start
from seqsmith.training.run_folder import RunFolder
from seqsmith.utils.devices import DTYPES, choose_device, matrix_rate

if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        request, callbacks = read_request(sys.argv[1], {"validation.held_out": 0, "compile": False, "out": scratch})
        plan = plan_start(request, None, RunFolder(Path(scratch)), callbacks)
        settings, vocab = plan.settings, plan.dataset.vocab
        model = Transformer.on_meta_device(settings.model, vocab.size, vocab.source.size)
        examples = Loader(plan.dataset, 100_000, 1).load().examples
        work = training_operations(model, examples) / sum(len(example.target) for example in examples)
        device = choose_device(settings.device)
        print(matrix_rate(device, DTYPES[settings.precision], 1024 if device.type == "cpu" else 8192), work)
