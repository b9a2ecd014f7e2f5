"""The manual's configuration files run, with only their sizes changed."""

import importlib.util
import re
from pathlib import Path

import pytest
from helpers import MICRO, records, write

import seqsmith

PAGES = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
CONFIGS = {
    page.stem: text for page in PAGES for text in re.findall(r"```yaml\n(.*?)```", page.read_text("utf-8"), re.S)
}


@pytest.mark.parametrize("page", CONFIGS)
def test_the_example_trains(page, pairs, tmp_path, monkeypatch):
    if "onmt" in CONFIGS[page] and not importlib.util.find_spec("pyonmttok"):
        pytest.skip("needs the onmt extra")
    monkeypatch.chdir(tmp_path)
    for name in re.findall(r"[\w.]+\.(?:en|de|txt|tsv)\b", CONFIGS[page]):
        lines = ("\t".join(pair) if name.endswith("tsv") else pair[name.endswith("de")] for pair in pairs[:40])
        write(tmp_path / name, lines)
    run = seqsmith.train(write(tmp_path / "config.yaml", [CONFIGS[page]]), **MICRO | {"validation.metrics": None})
    assert records(run, "valid")[-1]["step"] == MICRO["steps"]
