"""Under default settings a run destroys nothing, leaks nothing and reports no false success."""

import errno
import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import COMMAND, MICRO, final_tensors, flags, other_domain, records, same_tensors, write, write_pairs

import seqsmith
from seqsmith.data.demo import generate_pairs
from seqsmith.utils import UserError


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def audit(run):
    return json.loads((run / "data.json").read_bytes())


def saved(run):
    return sorted(path.name for path in (run / "checkpoints").glob("step-*"))


def test_a_failed_command_does_not_make_the_users_files_the_runs(cli, pairs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["train", "--task", "lm", *flags(MICRO), "--out", ".", "--train"]
    Path("bad.txt").write_bytes(b"caf\xe9\n")
    assert cli(*command, "bad.txt")[0] == 2
    assert cli("inspect", "--task", "lm", "--train", write(Path("text"), ["A dog."]), "--cache", ".")[0] == 0
    Path("data.json").write_text(json.dumps([english for english, _ in pairs[:50]]))
    write(Path("config.yaml"), ["# mine"])
    before = contents(tmp_path)
    status, _, said = cli(*command, "data.json")
    assert status == 2 and "would be overwritten" in said
    assert contents(tmp_path) == before


def test_a_run_leaves_the_users_files_in_its_folder_alone(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(".", **{"vocab.kind": "words"})
    (run / "tokens" / "mine").mkdir()
    mine = [write(run / name, ["mine"]) for name in ("tokenizer.json", "vocab.yml", "tokens/mine/a", "valid.output")]
    seqsmith.train(out=".", steps=8)
    assert [path.read_text() for path in mine] == ["mine\n"] * 4
    assert audit(train("next", **{"vocab.path": run}))["vocabulary"] == audit(run)["vocabulary"]


def test_a_run_is_not_put_where_its_data_lies_and_a_skipped_folder_is_named(cli, train, pairs, tmp_path):
    corpus = tmp_path / "corp"
    for number, name in enumerate("ab"):
        (corpus / name).mkdir(parents=True)
        write(corpus / name / "text", [pair[number] for pair in pairs[:30]])
    for data in (corpus, corpus / "b" / "text"):
        with pytest.raises(UserError, match=r"holds the data, such as .*b/text"):
            train(corpus / "b", task="lm", train=data)
    train(corpus / "run", task="lm", train=corpus, cache=corpus / "a")
    write(corpus / ".draft", ["Hidden."])
    _, out, said = cli("inspect", "--task", "lm", "--train", corpus, "--json")
    assert json.loads(out)["read"] == 60
    assert f"{corpus / 'run'} (a run)" in said and f"{corpus / '.draft'} (hidden)" in said and "token store" in said


@pytest.mark.parametrize("task", ["translation", "lm"])
def test_nothing_that_an_ancestor_trained_on_is_held_out(train, pairs, tmp_path, task):
    def files(name, chosen):
        return write_pairs(tmp_path, chosen, name)[: 2 if task == "translation" else 1]

    first = train("first", task=task, train=files("first", pairs[:400]), **{"validation.held_out": 0})
    second = train("second", origin=first, replay=0, train=files("second", pairs[400:800]))
    shutil.rmtree(first)
    third = train("third", origin=second, train=files("all", pairs))
    held_out = {row[1][0] for path in third.glob("tokens/*/valid.json") for row in json.loads(path.read_text())}
    old_valid = {row[1][0] for row in json.loads(next(second.glob("tokens/*/valid.json")).read_text())}
    assert len(held_out) >= 10 and held_out <= {english for english, _ in pairs[800:]} | old_valid
    # Nor is the old validation set, which is still scored, trained on.
    assert audit(third)["dropped"] == {"in_validation": len(old_valid - held_out)}
    assert same_tensors(final_tensors(third), final_tensors(seqsmith.train(out=third)))


def test_validation_data_is_left_out_of_training_and_counted(train, pairs, tmp_path):
    folder = tmp_path / "dd"
    folder.mkdir()
    write(folder / "train.txt", [english for english, _ in pairs[:100]])
    valid = write(folder / "valid.txt", [english for english, _ in pairs[100:120]])
    run = train(task="lm", train=folder, valid=valid)
    assert audit(run)["dropped"] == {"in_validation": 20}
    clean = train("clean", task="lm", train=folder / "train.txt", valid=valid)
    assert same_tensors(final_tensors(run), final_tensors(clean))
    report = audit(train("pairs", valid=write_pairs(tmp_path, pairs[197:220], "valid")))
    assert (report["read"], report["kept"], report["dropped"]) == (200, 197, {"in_validation": 3})


def test_validating_on_the_whole_training_set_is_taken_as_meant(train, corpus, capsys):
    assert audit(train(valid=corpus))["kept"] == 200
    assert "not on unseen text" in capsys.readouterr().err


@pytest.mark.parametrize(("steps", "continued"), [(260, False), (None, False), (260, True)])
def test_a_trial_that_is_made_longer_gets_the_settings_of_a_fresh_run(train, pairs, tmp_path, steps, continued):
    chosen = {"task": "lm", "train": write_pairs(tmp_path, pairs[:60], "few")[0]}
    chosen["valid"] = write_pairs(tmp_path, pairs[500:800], "valid")[0]
    if continued:
        chosen["origin"] = train("old", **chosen | {"train": write_pairs(tmp_path, pairs[60:120], "old")[0]})
    train(steps=5, **chosen)
    runs = train(steps=steps, **chosen), train("fresh", steps=steps, **chosen)
    longer, fresh = (seqsmith.load(run / "checkpoints" / "last").settings.model_dump(exclude={"out"}) for run in runs)
    assert longer == fresh and fresh["model"]["dropout"] > 0 and fresh["schedule"]["warmup"] > 0
    assert records(runs[0], "valid")[-1]["loss"] < 1.05 * records(runs[1], "valid")[-1]["loss"]


def test_what_the_user_chose_stays_when_a_run_is_made_longer(train):
    train(steps=5, **{"schedule.warmup": 1})
    settings = seqsmith.load(train(steps=200, **{"schedule.warmup": 1, "model.dropout": 0})).settings
    assert (settings.schedule.warmup, settings.model.dropout) == (1, 0)


@pytest.mark.parametrize("event", ["hang-up", "no reader", "ctrl-c through tee"])
def test_a_run_is_saved_when_its_terminal_or_its_reader_goes(corpus, tmp_path, event):
    settings = MICRO | {"train": corpus, "out": tmp_path / "run", "steps": 10**6, "log_every": 1}
    with subprocess.Popen([*COMMAND, "train", *flags(settings)], stderr=subprocess.PIPE, text=True) as process:
        assert any("update 3/" in line for line in process.stderr)
        if event != "no reader":
            process.send_signal(signal.SIGHUP if event == "hang-up" else signal.SIGINT)
        if event != "hang-up":
            process.stderr.close()
        process.wait(60)
    assert process.returncode == {"hang-up": 129, "no reader": 141, "ctrl-c through tee": 130}[event]
    assert len(saved(tmp_path / "run")) == 1 and "Stopped, and saved" in (tmp_path / "run" / "train.log").read_text()


def test_slow_updates_are_saved_by_the_clock_and_change_nothing(train, tmp_path, monkeypatch):
    expected, ages = train("fast", steps=20, save_every=15), []

    class FourMinutesEach(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("update "):
                steps = [int(name.removeprefix("step-")) for name in saved(tmp_path / "run")]
                ages.append(len(ages) + 1 - max(steps, default=0))

    real = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + 240 * len(ages))
    monkeypatch.setattr(logging.getLogger("seqsmith"), "handlers", [FourMinutesEach()])
    run = train(steps=20, save_every=15)
    assert len(ages) == 20 and 4 * max(ages) <= 15
    assert same_tensors(final_tensors(run), final_tensors(expected)) and saved(run) == saved(expected)


@pytest.mark.parametrize("steps", [1, 200])
def test_a_run_that_diverges_stops_and_says_so(cli, corpus, tmp_path, steps):
    settings = MICRO | {"train": corpus, "out": tmp_path / "run", "steps": steps, "optimizer.lr": 1000}
    status, _, said = cli("train", *flags(settings))
    assert status == 2 and "diverged" in said and "new best" not in said and "update 20/" not in said
    assert not saved(tmp_path / "run")


def test_a_copied_runs_config_trains_the_copy(cli, train, tmp_path):
    original = train("a")
    copy, before = shutil.copytree(original, tmp_path / "b", symlinks=True), contents(original)
    assert cli("train", copy / "config.yaml", "--steps", 60)[0] == 0
    assert contents(original) == before and saved(copy)[0] == "step-6" and "step-60" in saved(copy)
    assert seqsmith.load(copy).settings.schedule.warmup == 4


def test_a_run_that_is_moved_with_its_data_resumes(train, pairs, tmp_path):
    (tmp_path / "here").mkdir()
    files = write_pairs(tmp_path / "here", pairs[:200])
    train("here/runs/a", train=files, cache=tmp_path / "here" / "cache")
    (tmp_path / "here").rename(tmp_path / "there")
    assert "step-8" in saved(seqsmith.train(out=tmp_path / "there/runs/a", steps=8))
    assert not (tmp_path / "here").exists()


def overfitted(train, pairs, tmp_path, out="run"):
    """Return a run whose best checkpoint is not its last."""
    valid = write_pairs(tmp_path, [(english, "¿" * 30) for english, _ in pairs[300:305]], "valid")
    return train(out, valid=valid, valid_every=3, steps=9)


def scores(model):
    return seqsmith.load(model).score(["The dog."], ["Der Hund."])


def test_a_run_that_was_zipped_keeps_its_best_checkpoint(train, pairs, tmp_path):
    run, copy = overfitted(train, pairs, tmp_path), tmp_path / "unpacked"
    shutil.unpack_archive(shutil.make_archive(tmp_path / "archive", "zip", run), copy)
    assert scores(run) != scores(run / "checkpoints" / "last") == scores(copy / "checkpoints" / "last")
    assert scores(copy) == scores(copy / "checkpoints" / "best") == scores(run)
    assert "step-12" in saved(seqsmith.train(out=copy, steps=12))


def test_a_disk_without_symbolic_links_serves(train, pairs, tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    expected = overfitted(train, pairs, tmp_path, "linked")
    monkeypatch.setattr(os, "symlink", refuse)
    run = overfitted(train, pairs, tmp_path)
    for name in ("", "checkpoints/best", "checkpoints/last"):
        assert scores(run / name) == scores(expected / name)


MISALIGNED = {
    "one line": (lambda lines: [*lines[:100], *lines[101:], ""], r"near line (9\d|10\d),.* target seems to lack 1 "),
    "20 lines": (lambda lines: lines[:100] + lines[120:] + lines[:20], r"near line (9\d|10\d),.* lack 20 "),
    "35 lines": (
        lambda lines: lines[:2000] + lines[:35] + lines[2000:-35],
        r"near line (199\d|200\d),.* source .* 35 ",
    ),
    "sorted": (sorted, "its target is in sorted order"),
    "shuffled": (lambda lines: random.Random(0).sample(lines, len(lines)), "are unrelated"),
    "one file": (None, "one file given for both sides"),
}


@pytest.mark.parametrize("fault", MISALIGNED)
def test_misaligned_sides_are_refused(train, tmp_path, fault):
    (spoil, message), pairs = MISALIGNED[fault], generate_pairs(3000)
    source, target = write_pairs(tmp_path, pairs, "spoilt")
    files = [source, write(target, spoil([german for _, german in pairs])) if spoil else source]
    with pytest.raises(UserError, match=message):
        train(train=files)
    assert saved(train(train=files, strict=False))


def test_a_corpus_that_is_half_unreadable_or_largely_unknown_is_refused(train, pairs, tmp_path):
    rows = write(tmp_path / "a.tsv", ["\t".join(pair[: 2 - n % 2]) for n, pair in enumerate(pairs[:100])])
    with pytest.raises(UserError, match="from line 2 on, 50 of 100 records have too few or too many columns"):
        train(train=rows)
    lines = [json.dumps({"body" if n % 2 else "text": english}) for n, (english, _) in enumerate(pairs[:100])]
    with pytest.raises(UserError, match=r"50 of 100 records have no text.*--text-key"):
        train(task="lm", train=write(tmp_path / "a.jsonl", lines))
    known, text = write(tmp_path / "list", ["</s>", "<unk>", "a"]), write(tmp_path / "text", ["a a a a a b b b"] * 30)
    with pytest.raises(UserError, match="38% of the tokens are unknown to the vocabulary, most often 'b'"):
        train(task="lm", train=text, vocab={"path": known})


def test_what_is_passed_on_holds_no_path_and_no_old_text(train, pairs, tmp_path):
    old = train("old", cache=tmp_path / "cache")
    files = write_pairs(tmp_path, [("", "leer"), *other_domain(pairs[200:300])], "new")
    run = train(origin=old, train=files, terms=write(tmp_path / "terms", ["Pharma"]), save_every=3)
    mean = seqsmith.average([run], tmp_path / "mean", last=2)
    for file in (*(run / "checkpoints" / "last").iterdir(), *mean.iterdir(), run / "report.html"):
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file
    page, old_valid = (run / "report.html").read_text(), (run / "previous" / "valid.source").read_text().splitlines()
    assert "new.en and new.de: dropped 1" in page and old_valid and not any(line in page for line in old_valid)


HOST = """
import json, logging, os, sys
import numpy, torch

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096

logging.getLogger("seqsmith").setLevel(logging.ERROR)
import seqsmith
torch.manual_seed(5)
state, environment = torch.get_rng_state(), dict(os.environ)
run = seqsmith.train(**json.loads(sys.argv[1]))
seqsmith.load(run).translate(["The dog."])
before, large, pin = resident(), numpy.ones(50_000_000), numpy.ones(10_000)
del large
print(json.dumps({
    "memory is returned": resident() < before + 50_000_000,
    "seed": torch.equal(state, torch.get_rng_state()),
    "environment": not {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} & (os.environ.keys() - environment.keys()),
    "log": "update 6/6" in (run / "train.log").read_text(),
    "level": logging.getLogger("seqsmith").level == logging.ERROR,
}))
"""


def test_the_host_program_is_left_as_it_was(corpus, tmp_path):
    settings = json.dumps(MICRO | {"train": corpus, "out": tmp_path / "run", "processes": 2}, default=str)
    done = subprocess.run([sys.executable, "-c", HOST, settings], capture_output=True, text=True, check=True)
    assert [name for name, kept in json.loads(done.stdout).items() if not kept] == [] and not done.stderr


def test_a_process_that_dies_at_its_start_raises_in_the_host(corpus, tmp_path):
    write(tmp_path / "sitecustomize.py", ["import os", "if os.environ.get('RANK'): os._exit(3)"])
    program = "import json, sys, seqsmith\ntry: seqsmith.train(**json.loads(sys.argv[1]))\n"
    program += "except seqsmith.UserError as error: print(error)"
    settings = json.dumps(MICRO | {"train": corpus, "out": tmp_path / "run", "processes": 2}, default=str)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run([sys.executable, "-c", program, settings], capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "has died" in done.stdout


def test_how_test_files_are_read_does_not_depend_on_the_training_files(cli, train, pairs, tmp_path):
    quoted = [f'"{english}"\t"{german}"' for english, german in [("a", "b"), *pairs[:100]]]
    run, test = train(train=write(tmp_path / "train.tsv", quoted), quoted=True), pairs[:5]
    expected = seqsmith.load(run).evaluate(*zip(*test, strict=True))["loss"]
    spreadsheet = write(tmp_path / "quoted.tsv", quoted[:6])
    for files in (
        write_pairs(tmp_path, test),
        [write(tmp_path / "a.tsv", map("\t".join, test))],
        [spreadsheet, "--quoted"],
        [write(tmp_path / "headless.tsv", quoted[1:6])],
    ):
        status, out, said = cli("evaluate", run, "--json", "--test", *files)
        assert status == 0 and json.loads(out)["loss"] == expected, said

    bodies, texts = ([json.dumps({key: english}) for english, _ in pairs[:30]] for key in ("body", "text"))
    run = train("lm", task="lm", train=write(tmp_path / "bodies.jsonl", bodies), text_key="body")
    one, other = (cli("score", run, "--test", write(tmp_path / "test.jsonl", lines)) for lines in (bodies, texts))
    assert one == other and len(one[1].split()) == 30


def test_a_line_of_two_brackets_is_text(train, tmp_path):
    text = write(tmp_path / "code", ["x = [[", "1,", "]]"])
    assert audit(train(task="lm", train=text, unit="line"))["kept"] == 3


@pytest.mark.parametrize("task", ["denoising", "mlm"])
def test_a_mask_may_be_written_as_roberta_writes_it(train, corpus, task):
    model = seqsmith.load(train(task=task, train=corpus[0]))
    assert model.fill(["A <mask> runs."]) == model.fill(["A [MASK] runs."]) != ["A <mask> runs."]


def test_a_column_that_is_nearly_all_empty_is_refused_and_blank_lines_are_not(train, pairs, tmp_path):
    rows = ["\t".join(pair) for pair in pairs[:40]]
    with pytest.raises(UserError, match="38 of 40 pairs have an empty side"):
        train(train=write(tmp_path / "half.tsv", [*rows[:2], *(f"\t{german}" for _, german in pairs[2:40])]))
    run = train("spaced", train=write(tmp_path / "spaced.tsv", [f"{row}\n\n" for row in rows]))
    assert json.loads((run / "data.json").read_bytes())["kept"] == 40
