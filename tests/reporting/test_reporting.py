"""The report, the dry run and the schema."""

import json
import os
import re
import shutil
import subprocess

import jsonschema
import pytest
from helpers import MICRO, flags, other_domain, write, write_pairs
from ruamel.yaml import YAML

import seqsmith

HOSTILE = "<script>document.title='ran'</script><img src=x onerror=alert(1)>"


@pytest.fixture
def page(train, pairs, tmp_path, cli):
    files = write_pairs(tmp_path, [(f"{english} {HOSTILE}", german) for english, german in pairs[:100]], "<i>odd")
    old = train("<b>old", train=files, valid_every=3)
    new = train("new", origin=old, train=write_pairs(tmp_path, other_domain(pairs[:100]), "new"))
    assert cli("report", old, new, "--out", tmp_path / "both.html")[:2] == (0, f"{tmp_path / 'both.html'}\n")
    assert "Examples by source length" in (old / "report.html").read_text()
    return tmp_path / "both.html"


def test_the_page_compares_runs_and_keeps_text_as_text(page, cli, tmp_path):
    text = page.read_text()
    assert not re.search("<(script|img|b|i|link)>|<img|https?:", text) and "&lt;script&gt;" in text
    for part in ("Training loss", "new, old data", "new, new data", "Learning rate", "per second", "&lt;b&gt;old"):
        assert part in text
    assert '<tr class="differs"><td>replay</td><td></td><td>0.5</td>' in text
    assert "is not a run" in cli("report", tmp_path)[2]


def test_a_browser_draws_it(page, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    options = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    options += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *options.split(), f"--user-data-dir={tmp_path / 'browser'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>&lt;b&gt;old, new</title>" in dom and dom.count("<svg") == 9 and "<script" not in dom


@pytest.mark.parametrize("task", ["lm", "denoising", "mlm"])
def test_every_task_has_samples(train, corpus, task):
    run = train(task=task, train=corpus[0], unit="line", valid_every=3)
    samples = [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]
    assert [sample["step"] for sample in samples] == [3, 3, 3, 6, 6, 6]
    assert all(sample["output"].split()[0] == sample["reference"].split()[0] for sample in samples)


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli, corpus, tmp_path):
    command = ["train", *flags(MICRO | {"train": corpus, "out": tmp_path / "run"})]
    status, out, _ = cli(*command, "--dry-run")
    assert status == 0 and not (tmp_path / "run").exists() and "estimated time" in out and "estimated memory" in out
    assert cli(*command)[0] == 0 and out.endswith((tmp_path / "run" / "config.yaml").read_text())
    assert (
        f"parameters: {sum(one.numel() for one in seqsmith.load(tmp_path / 'run').transformer.parameters()):,}" in out
    )


def test_the_schema_takes_what_the_reader_takes(cli, train):
    schema = json.loads(cli("schema")[1])
    for settings in (YAML(typ="safe").load(train() / "config.yaml"), {"train": "a.tsv", "model.layers": 2}):
        jsonschema.validate(settings, schema)
    for settings in ({"model": {"layer": 2}}, {"steps": 0}, {"task": "chat"}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(settings, schema)


def test_bash_completes_a_command(cli, tmp_path):
    script = cli("completion", "bash")[1]
    function = re.search(r"complete .*-F (\S+)", script)[1]
    trial = f'COMP_WORDS=(seqsmith tra); COMP_CWORD=1; COMP_LINE="seqsmith tra"; {function}; echo "${{COMPREPLY[@]}}"'
    done = subprocess.run(["bash", write(tmp_path / "trial.sh", [script, trial])], capture_output=True, text=True)
    assert sorted(done.stdout.split()) == ["train", "translate"]
