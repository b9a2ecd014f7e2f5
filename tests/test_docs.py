"""The manual's commands and configuration files run, and so do the recipes, with only their sizes changed."""

import importlib.util
import json
import re
import shlex
from pathlib import Path

import pytest
from helpers import MICRO, bert_folder, flags, other_domain, records, write, zh_documents

import seqsmith
from seqsmith.cli import inference, vocab
from seqsmith.config.loading import read_yaml
from seqsmith.config.reference import manual_page

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


CONFIGS = {name: text for name, page in PAGES.items() for text in blocks(page, "yaml")}
CONFIGS |= {path.stem: path.read_text() for path in sorted((ROOT / "recipes").glob("*.yaml"))}
COMMANDS = {
    name: [line for text in blocks(page, "sh") for line in text.splitlines() if "seqsmith " in line]
    for name, page in PAGES.items()
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_files(text, pairs):
    if "onmt" in text and not importlib.util.find_spec("pyonmttok"):
        pytest.skip("needs the onmt extra")
    for name in re.findall(r"[\w./-]+\.(?:en|de|txt|tsv|jsonl)\b", re.sub(r"--out \S+", "", text)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        forms = {"tsv": "\t".join, "jsonl": lambda pair: json.dumps({"text": pair[0]}), "de": lambda pair: pair[1]}
        form, chosen = (
            forms.get(name.rpartition(".")[2], lambda pair: pair[0]),
            [("Zyxwürfel",)] if "term" in name else pairs[:40],
        )
        write(Path(name), map(form, other_domain(chosen) if "new" in name else chosen))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_configuration_trains(name, pairs, train):
    make_files(CONFIGS[name], pairs)
    config, sizes = write(Path("config.yaml"), [CONFIGS[name]]), MICRO | {"validation.metrics": None}
    if "origin" in read_yaml(config):
        train("runs/wmt17")
    if "bert-base-chinese" in CONFIGS[name]:
        sizes["vocab.path"] = bert_folder(Path("bert"))
    run = seqsmith.train(config, **sizes | ({"epochs": 1000} if "epochs" in CONFIGS[name] else {}))
    assert records(run, "valid")[-1]["step"] == MICRO["steps"]


@pytest.mark.parametrize("page", [name for name, lines in COMMANDS.items() if lines])
def test_the_commands_run(page, pairs, cli, train, monkeypatch):
    text = "\n".join(COMMANDS[page])
    make_files(text, pairs)
    Path("corpus").mkdir()
    write(Path("corpus/documents.jsonl"), (json.dumps({"text": document}) for document in zh_documents(40)))
    bert_folder(Path("bert"))
    for run in ("runs/ende", "runs/adapted"):
        if run in text and f"--out {run}" not in text:
            train(run, save_every=3)
    for line in COMMANDS[page]:
        piped = ""
        for stage in line.partition("  #")[0].split(" | "):
            program, *words = shlex.split(stage.partition(" > ")[0])
            if "<" in words:
                piped, words = Path(words[-1]).read_text(), words[:-2]
            for module in (inference, vocab):
                monkeypatch.setattr(module, "input_batches", lambda *_, piped=piped: [piped.splitlines()[:3]])
            sizes = flags(MICRO) if words[0] in ("train", "continue") else []
            status, piped, said = (0, words[0], "") if program == "echo" else cli(*words, *sizes)
            assert status == 0, f"{line}\n{said}"


def test_the_settings_page_is_current_and_links_lead_somewhere():
    assert PAGES["settings"].read_text("utf-8") == manual_page(), "run `make docs`"
    for page in (*PAGES.values(), ROOT / "recipes" / "README.md"):
        for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
            text = (page.parent / name if name else page).read_text("utf-8")
            heading = rf"^#+ `?{anchor.replace('-', '.')}`?$"
            assert not anchor or re.search(heading, text, re.MULTILINE | re.IGNORECASE), (page, anchor)
