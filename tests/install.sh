#!/usr/bin/env bash
# Installs seqsmith as a user does, into a clean environment outside the checkout, and uses it there.
#
#   install.sh [wheel]  a wheel of the working tree, with the newest versions that pyproject.toml allows
#   install.sh git      the same from the last commit, by its URL
#   install.sh lowest   the wheel and its extras, with the lowest versions that pyproject.toml allows
#
# PyTorch always has its version from constraints.txt. Nothing else is taken from that file.
set -euo pipefail
way=${1:-wheel}
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

# expect STATUS PATTERN COMMAND...: the command must end with that status, and print a line that matches.
expect() {
    local wanted=$1 pattern=$2 status=0
    shift 2
    echo "+ $*"
    "$@" < /dev/null > output 2>&1 || status=$?
    if [ "$status" != "$wanted" ] || ! grep -qE -- "$pattern" output; then
        cat output >&2
        echo "FAILED with status $status. Wanted $wanted, and a line that matches: $pattern" >&2
        exit 1
    fi
}

lowest_versions() {
    "$python" - "$root/pyproject.toml" <<'PYTHON'
import re, sys, tomllib

with open(sys.argv[1], "rb") as file:
    declared = tomllib.load(file)
extras = [one for name, each in declared["project"]["optional-dependencies"].items() if name != "dev" for one in each]
for requirement in declared["build-system"]["requires"] + declared["project"]["dependencies"] + extras:
    if not (found := re.match(r"([\w.-]+)[^;]*>=\s*([\w.]+)", requirement)):
        sys.exit(f"{requirement} has no lower bound")
    if found[1] != "torch":
        print(f"{found[1]}=={found[2]}")
PYTHON
}

grep '^torch==' "$root/constraints.txt" > versions.txt
"$python" -m venv env
case $way in
    wheel)
        env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"
        package=$(echo dist/seqsmith-*.whl)
        ;;
    git)
        package="git+file://$root"
        ;;
    lowest)
        lowest_versions >> versions.txt
        "$python" -m venv builder
        builder/bin/pip install --quiet --constraint versions.txt hatchling
        builder/bin/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist "$root"
        package="$(echo dist/seqsmith-*.whl)[ctranslate2,dask,onmt]"
        ;;
    *)
        echo "usage: $0 [wheel|git|lowest]" >&2
        exit 2
        ;;
esac
expect 0 '^Successfully installed' env/bin/pip install --constraint versions.txt "$package"
env/bin/pip freeze | paste -sd ' '
PATH=$scratch/env/bin:$PATH
export XDG_CACHE_HOME=$scratch/cache HF_HUB_OFFLINE=1

test -f env/lib/python*/site-packages/seqsmith/py.typed
expect 0 'train' seqsmith --help
expect 0 '^BLEU (9[0-9]|100)' seqsmith demo

# Another domain: the demo's test sentences, with a word that its vocabulary has never seen.
sed 's/\t/ Pharmacokinetics\t/; s/$/ Pharmakokinetik/' runs/demo/generated/test.tsv > new.tsv
echo 'The cat calls my white cow. Pharmacokinetics' > new.en
expect 0 'read 200 pairs and kept 200' seqsmith inspect --task translation --train new.tsv
expect 0 '^[1-9][0-9]* are new' seqsmith vocab grow runs/demo --train new.tsv --add 20 --out grown.model
expect 0 '^update 4/4' seqsmith continue runs/demo --train new.tsv --add-tokens 20 --steps 4 --out runs/grown
expect 0 'transformers is not installed' seqsmith export runs/grown --format hf --out hf
expect 0 '▁Pharmacokinetics' seqsmith vocab encode hf --pieces --input new.en
expect 0 'Katze' seqsmith translate hf --input new.en

# The libraries that those commands do not reach.
python -W error::RuntimeWarning - <<'PYTHON'
import json
import string

from huggingface_hub import snapshot_download
from pyarrow import Table, parquet
from xopen import xopen

from seqsmith.data.readers.tfrecord import masked_crc

assert masked_crc(b"123456789") == 0xC78AB0E5
with xopen("zh.jsonl.zst", "w", encoding="utf-8", threads=0) as file:
    file.writelines(json.dumps({"text": f"我今天去打篮球。我明天去旅游{number}。"}) + "\n" for number in range(40))
with open("vocab.txt", "w", encoding="utf-8") as file:
    pieces = "[PAD] [UNK] [CLS] [SEP] [MASK]".split() + list("我今天去打篮球明旅游。")
    pieces += [mark + letter for mark in ("", "##") for letter in string.ascii_lowercase + string.digits]
    print(*pieces, sep="\n", file=file)
with open("new.tsv", encoding="utf-8") as file:
    rows = [{"translation": dict(zip(("en", "de"), line.strip().split("\t")))} for line in file]
parquet.write_table(Table.from_pylist(rows), "new.parquet")
PYTHON
expect 0 'Read 200 and kept 200' seqsmith clean --train new.parquet --languages eng deu --out kept.tsv
cmp kept.tsv new.tsv
printf 'msgid "The cat calls %%s."\nmsgstr ""\n' > messages.pot
echo '<xliff version="1.2"><file source-language="en" target-language="de"><body><trans-unit id="1">
<source>The <g id="1">cat</g> calls my cow.</source></trans-unit></body></file></xliff>' > units.xlf
expect 0 '^Translated 1 ' seqsmith translate runs/demo --input messages.pot --output messages.po
grep -q 'msgstr ".*Katze.*%s' messages.po
expect 0 '^Translated 1 ' seqsmith translate runs/demo --input units.xlf --output units.de.xlf
grep -q '<target.*<g id="1">.*</g>' units.de.xlf
expect 0 'rougeL' seqsmith train --task seq2seq --train kept.tsv --steps 2 --out runs/summaries
expect 0 '^[1-9][0-9]* are new' seqsmith vocab grow vocab.txt --train new.tsv --add 20 --out grown.txt
expect 0 'shards' seqsmith split --input_path zh.jsonl.zst --output_path shards --shard 2
expect 0 'rows' seqsmith mask --input_path shards --output_path h5 --tokenizer_path vocab.txt --seq_len 32
test -s h5/1.h5

if [ "$way" = lowest ]; then
    expect 0 'CTranslate2' seqsmith export runs/grown --format ctranslate2 --out ct2
    expect 0 'Katze' seqsmith translate runs/demo --engine ctranslate2 --input new.en
    expect 0 '^Wrote' seqsmith vocab train --train new.tsv --kind onmt --size 300 --out new.onmt
    expect 0 'shards' python -c '
import distributed, seqsmith
with distributed.LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
    seqsmith.split(input_path="zh.jsonl.zst", output_path="again", shard=2, scheduler=cluster.scheduler_address)'
    cmp shards/1.txt again/1.txt
else
    expect 2 'extra \[ctranslate2\]' seqsmith translate runs/demo --engine ctranslate2
fi
echo "The $way install works."
