"""Knowledge that belongs in one place stays there."""

import ast
from pathlib import Path

import pytest
from helpers import TASKS

import seqsmith
from seqsmith.config import Role
from seqsmith.config.schema import CorpusSettings
from seqsmith.config.values import FIELDS

SOURCE = Path(seqsmith.__file__).parent


def trees(outside):
    for path in sorted(SOURCE.rglob("*.py")):
        if not (name := path.relative_to(SOURCE).as_posix()).startswith(outside):
            yield name, ast.parse(path.read_text("utf-8"))


def task_branches(tree):
    """Return the lines that compare something with a task's name, or that have a table by task."""
    for node in ast.walk(tree):
        keys = node.keys if isinstance(node, ast.Dict) else []
        compared = ast.walk(node) if isinstance(node, ast.Compare | ast.MatchValue) else []
        if any(isinstance(one, ast.Constant) and one.value in TASKS for one in (*keys, *compared)):
            yield node.lineno


@pytest.mark.parametrize("code", ["s.task == 'lm'", "t in ('lm', 'x')", "{'mlm': 1}[t]", "match t:\n case 'lm': 1"])
def test_a_branch_on_a_task_is_recognised(code):
    assert list(task_branches(ast.parse(code)))


def test_only_tasks_and_other_tools_commands_branch_on_a_tasks_name():
    assert not [(name, line) for name, tree in trees(("tasks/", "compat/")) for line in task_branches(tree)]


def test_only_the_sequence_format_reads_the_settings_that_frame_a_sequence():
    readers = {
        name
        for name, tree in trees(("config/",))
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in ("eos_start", "source_bos")
    }
    assert readers == {"tasks/base.py", "tasks/sequence_format.py"}


def test_every_setting_says_whether_it_shapes_the_token_store():
    """Otherwise a run could be served a store that was made with another value."""
    for name, field in (*FIELDS.items(), *CorpusSettings.model_fields.items()):
        roles = [role for one in field.metadata if isinstance(one, Role) for role in one]
        said = [role for role in roles if role in Role.STORE | Role.CONTENTS | Role.FIXED | Role.FREE]
        assert len(said) == 1, f"give {name} exactly one of the roles STORE, CONTENTS, FIXED and FREE"
