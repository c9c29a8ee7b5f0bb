import json
import shlex

from tests.support.commands import run
from tests.support.docs import examples


def test_the_commands(gpu, beside_a_model):
    (commands,) = examples("docs/running.md", "sh")
    plain, asked, chat = (run(*shlex.split(line)[1:]) for line in commands.splitlines())
    assert plain.stdout == "Once upon a time a\n" and "replayed" in plain.stderr
    assert json.loads(asked.stdout)["text"].startswith(" the baker opens the shop")
    assert chat.stdout == json.loads(asked.stdout)["text"] + "\n"
