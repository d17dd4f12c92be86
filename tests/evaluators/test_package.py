"""What goes into a reward's zip. Each package is really run, apart from this machine's modules."""

import decimal
import importlib
import runpy
import subprocess
import sys
from contextlib import closing
from textwrap import dedent

import pytest
from airflow.sdk.log import _secrets_masker

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.evaluators.package import HANDLER, pack, zipped
from airflow_agentrft.evaluators.protocol import reply_of, scores_of
from airflow_agentrft.evaluators.requirements import Requirements
from airflow_agentrft.evaluators.source import Source
from airflow_agentrft.local.lambda_process import LambdaProcesses
from airflow_agentrft.runtime.compat.task_sdk import masked_secrets

HEAD = "from airflow.sdk import DAG, Variable, dag, task\nTOKEN = 'hunter2'\n"


@pytest.fixture(autouse=True)
def own_decimal_context():
    """Some of the DAG files below lower the precision, which would hold for every later test."""
    with decimal.localcontext():
        yield


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def file(name, code):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(code))
        return path

    return file


@pytest.fixture
def from_dag(write):
    """Packs the last function that a DAG file passes to `use`."""

    def packed(code, head=HEAD):
        used = []
        runpy.run_path(str(write("my-dag.py", head + dedent(code))), {"use": used.append})
        return pack(Source.of(used[-1]))

    return packed


def reward_of(package):
    with closing(LambdaProcesses(package.as_zip(), HANDLER, 30, {})) as processes:
        invocation = processes.invoke(samples := [{"messages": [{"role": "assistant", "content": "abc"}]}])
    return scores_of(reply_of(invocation.payload, failed=invocation.failed), samples)[0].reward


WORKING = {
    "helpers, constants and imports": """
        import json, re as regex, pendulum
        from dataclasses import dataclass
        PATTERN = regex.compile("[a-z]")
        @dataclass
        class Letters:
            text: str
            def count(self): return len([one for one in PATTERN.findall(self.text)])
        def score(row, answer): return Letters(answer).count()
        use(score)
    """,
    "tables filled later": """
        POINTS, RULES = {}, []
        POINTS["a"] = 1
        for letter in "b":
            POINTS.update({letter: 1})
        def fill(): POINTS["c"] = 0.5
        fill()
        def rule(function): RULES.append(function)
        @rule
        def bonus(): return 0.5
        def score(row, answer): return sum(POINTS[one] for one in answer) + sum(one() for one in RULES)
        with DAG("d", params=POINTS, doc_md=TOKEN):
            use(score)
    """,
    "inside the DAG's block, under a name that is used again": """
        with DAG("d", doc_md=TOKEN):
            FACTOR = 1
            def score(row, answer): return FACTOR * len(answer)
            use(score)
            score = task(lambda: TOKEN, task_id="t")()
    """,
    "inside a DAG function": """
        @dag(doc_md=TOKEN)
        def pipeline():
            def score(row, answer): return len(answer)
            use(score)
        pipeline()
    """,
    "a global that a call sets, and a list that is passed on": """
        import heapq
        WEIGHT, HEAP = None, []
        def configure():
            global WEIGHT
            WEIGHT = 2
        done = configure()
        heapq.heappush(HEAP, 1)
        def score(row, answer): return WEIGHT + HEAP[0]
        use(score)
    """,
    "a lambda": "use(lambda row, answer: len(answer))",
    "a default from the top of the file": """
        SIZE = len
        def f(): use(lambda row, answer, size=SIZE: size(answer))
        f()
    """,
    "a local name like a global one": """
        def score(row, answer):
            TOKEN = task = len(answer)
            return TOKEN and task
        use(score)
    """,
    "made by a function": """
        def scaled(factor): return lambda row, answer: factor * len(answer)
        score = scaled(1)
        use(score)
    """,
    "decorated": """
        import functools
        def plus_one(function):
            @functools.wraps(function)
            def wrapper(*arguments): return function(*arguments) + 1
            return wrapper
        @plus_one
        def score(row, answer): return 2
        use(score)
    """,
    "a value from the environment": """
        import os
        os.environ["MARK"] = "3"
        MARK = float(os.environ.pop("MARK", "1"))
        use(lambda row, answer: MARK)
    """,
    "an attribute set on a class, and an enum": """
        import enum
        class Level(enum.Enum): HIGH = 2
        class Rules: mark = 0
        setattr(Rules, "mark", 1)
        use(lambda row, answer: Rules.mark + Level.HIGH.value)
    """,
    "a dict changed through an alias, before and during the call": """
        WEIGHTS = {"a": {"w": 0}}
        alias = WEIGHTS["a"]
        alias["w"] = 1
        def double(): alias["w"] *= 3
        def score(row, answer):
            double()
            return WEIGHTS["a"]["w"]
        use(score)
    """,
    "a block that also sets a password": """
        if TOKEN:
            MARK, DB = 3, "hunter2"
        use(lambda row, answer: MARK)
    """,
    "two entries of the settings": """
        SETTINGS = {"marks": {"a": 1, "b": 2, "db": "hunter2"}, "login": "hunter2", "dag": DAG("d")}
        def bonus(): return SETTINGS["marks"]["b"]
        use(lambda row, answer: SETTINGS["marks"]["a"] + bonus())
    """,
    "settings that are read with get": """
        SETTINGS = {"a": 1, "more": {"b": 1, "db": "hunter2"}, "slack": "hunter2"}
        use(lambda row, answer: SETTINGS.get("a") + SETTINGS.get("more", {}).get("b", 0) + SETTINGS.get("c", 1))
    """,
    "a key that only starts with a constant": """
        SETTINGS = {"x": 0, "xabc": 3}
        use(lambda row, answer: SETTINGS.get("x" + answer))
    """,
    "settings in a dataclass, a class, a namespace and a named tuple": """
        import collections, dataclasses, types
        @dataclasses.dataclass
        class Settings:
            mark: int = 0
            warehouse: str = "hunter2"
        class Rules: marks, login = {"a": 1, "db": "hunter2"}, "hunter2"
        pair = collections.namedtuple("Pair", "mark db")(1, "hunter2")
        ONE, MORE = Settings(1), types.SimpleNamespace(pair=pair, db="hunter2")
        use(lambda row, answer: ONE.mark + Rules.marks["a"] + MORE.pair.mark)
    """,
    "settings inside a DAG function": """
        @dag
        def pipeline():
            settings = {"mark": 3, "db": "hunter2"}
            use(lambda row, answer: settings["mark"])
        pipeline()
    """,
    "an object that a method changes, and a property": """
        class Counter:
            n = 0
            def add(self): self.n += 1
            @property
            def twice(self): return 2 * self.n
        ONE = Counter()
        add, OTHER = ONE.add, Counter()
        OTHER.n = 1
        use(lambda row, answer: add() or ONE.n + OTHER.twice)
    """,
    "readers that are entries themselves": """
        def third(): return STEPS["mark"]
        def second(): return STEPS["third"]()
        def first(): return STEPS["second"]()
        STEPS = {"first": first, "second": second, "third": third, "mark": 3, "db": "hunter2"}
        use(lambda row, answer: STEPS["first"]())
    """,
    "a loop's variable, and a variable of the function around it": """
        def make(j): return [lambda row, answer, k=k: j + k for k in (1, 5)]
        use(make(2)[0])
    """,
    "a partial": """
        import functools
        def score(row, answer, factor): return factor * len(answer)
        use(functools.partial(score, factor=1))
    """,
    "an object that is called, with a cached helper": """
        import functools
        @functools.cache
        def count(n): return n and 1 + count(n - 1)
        class Scorer:
            def __call__(self, row, answer): return count(len(answer))
        use(Scorer())
    """,
    "the environment itself": """
        from os import environ
        environ["NOTE"] = TOKEN
        use(lambda row, answer: int(environ.get("NO_SUCH_MARK", 3)))
    """,
    "an optional import": """
        try:
            from no_such_speedup import size
        except ImportError:
            size = len
        def score(row, answer): return size(answer)
        use(score)
    """,
}


@pytest.mark.parametrize("code", WORKING.values(), ids=WORKING)
def test_a_function_leaves_its_dag_file_with_what_it_uses_and_no_more(from_dag, code, monkeypatch):
    monkeypatch.setenv("NOTE", "")
    package = from_dag(code)
    assert reward_of(package) == 3
    assert not any(b"hunter2" in content or b"airflow" in content for content in package.files.values())


def test_an_annotation_from_airflow_needs_no_airflow(from_dag):
    code = "def score(row: DAG, answer): return 3\nuse(score)"
    assert reward_of(from_dag(code, f"from __future__ import annotations\n{HEAD}")) == 3


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def score(row, answer): return Variable.get('a')", "uses Variable of airflow.sdk"),
        ("T = [DAG('d')]\ndef score(row, answer): return len(T)", "uses DAG of airflow.sdk"),
        ("import threading\nL = threading.Lock()\ndef score(row, answer): return L.locked()", "a module of its own"),
        ("import boto3\nS = boto3.Session()\ndef score(row, answer): return S", "the worker's credentials"),
        (
            "import decimal\nif False: decimal.getcontext().prec = 3\ndef score(row, answer): return decimal",
            "uses decimal, which line 4 of my-dag.py may change",
        ),
        (
            "from decimal import *\nfrom decimal import getcontext as g\nc = g()\nc.clear_flags()\n"
            "def score(row, answer): return Decimal(1)",
            "uses decimal, which line 6",
        ),
        ("S = {'mark': 1, 'db_password': 'x'}\ndef score(row, answer): return S.get(answer)", "holds db_password"),
        ("S = {'to': 'https://hooks.slack.com/services/T0/B0/x'}\nuse(lambda row, answer: S[answer])", "holds to"),
        (
            "import decimal\n@dag\ndef d():\n  decimal.getcontext().prec = 3\n  use(lambda row, answer: decimal)\nd()",
            "uses decimal, which line 6",
        ),
        (
            "import pathlib\nP = pathlib.Path(__file__).parent / 'marks.txt'\nP.write_text('1')\n"
            "def score(row, answer): return P.exists()",
            "names the file marks.txt",
        ),
        (
            "from collections import namedtuple\nS = namedtuple('S', 'a pwd')(1, 'x')\nuse(lambda row, answer: S[0])",
            "holds pwd",
        ),
        ("class S: mark, url = 1, 'db://me:x@host'\ndef score(row, answer): return S()", "holds url, which looks"),
        (
            "import os\nK = 'Bearer ' + os.environ['GRADER_API_KEY']\ndef score(row, answer): return len(K)",
            "value of the environment variable GRADER_API_KEY",
        ),
        ("import pendulum\ndef score(row, answer): return pendulum.now().day", "imports pendulum, which Lambda"),
        ("def score(row, answer):\n  if not answer: import helpers", "imports helpers"),
        ("def score(answer): pass", "This one takes (answer)"),
        ("def score(event, context): pass", "is a Lambda handler"),
    ],
)
def test_what_cannot_leave_is_named(from_dag, code, message, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", "made-up-for-this-test")
    with pytest.raises(InvalidInputError) as caught:
        from_dag(code if "use(" in code else f"{code}\nuse(score)")
    assert message in str(caught.value)


def test_a_function_without_a_file_is_refused():
    with pytest.raises(InvalidInputError, match="Define it with `def`"):
        Source.of(eval("lambda row, answer: 1"))


def test_the_version_is_the_same_in_every_process_and_checkout(write):
    code = """
        import dataclasses, enum, pathlib, re, sys
        from random import choice
        from airflow_agentrft.evaluators.capture import capture
        WORDS, HERE, PATTERN = {"one", "two", "three", "four"}, pathlib.Path(__file__).parent / "a", re.compile("a")
        class Level(enum.Enum): HIGH = 2
        @dataclasses.dataclass
        class Rule: mark: int = 1
        def score(row, answer): return answer in {"a", "b", "c"}, WORDS, HERE, PATTERN, Level, Rule(), choice
        print(capture(score, [pathlib.Path(__file__)]).digest)
    """
    paths = write("a/dag.py", code), write("b/c/dag.py", f"\n\n{code}")
    digests = {
        subprocess.check_output([sys.executable, path], env={"PYTHONHASHSEED": str(seed)})
        for seed, path in enumerate(paths)
    }
    assert len(digests) == 1


def test_a_dag_file_may_not_change_the_rewards_module(write):
    source = Source.named(f"{write('marks.py', 'def score(row, answer): return 1')}:score")
    with pytest.raises(InvalidInputError, match=r"uses marks, which line 2 of dag.py may change: `marks.MARK`"):
        pack(source, dag_file=write("dag.py", "import marks\nmarks.MARK = 0.9"))


def test_a_dag_file_may_not_add_to_the_rewards_module_by_a_decorator(write):
    source = Source.named(f"{write('marks.py', 'def score(row, answer): return 1')}:score")
    with pytest.raises(InvalidInputError, match=r"uses marks, which line 2 of dag.py may change: `rule`"):
        pack(source, dag_file=write("dag.py", "from marks import rule\n@rule\ndef bonus(): pass"))
    pack(source, dag_file=write("dag.py", "import marks\n@task\ndef tidy(): marks.reset()\ntidy()"))


@pytest.mark.parametrize(
    "code",
    [
        "from os import getenv as read\nNAME = 'WEIGHT_A'\nuse(lambda row, answer: read(NAME))",
        "import os\nuse(lambda row, answer: os.environ.get(f'WEIGHT_{answer}'))",
        "import os\nuse(lambda row, answer: os.path.expandvars('${WEIGHT_A}'))",
    ],
)
def test_a_variable_of_the_worker_is_noticed_however_it_is_named(from_dag, code, monkeypatch):
    monkeypatch.setenv("WEIGHT_A", "1")
    assert from_dag(code).missing_variables == ["WEIGHT_A"]


def test_secrets_in_the_folder_stay_out_or_are_refused(write, tmp_path):
    write("code/grade.py", "import keys\ndef score(row, answer): return len(keys.API_KEY)")
    write("code/keys.py", "API_KEY = 'abc'")
    write("code/tokens.json", '{"eos_token": "END", "max_token": 512}')
    for name in ("prod.env", "deploy/id_rsa", "credentials.json"):
        write(f"code/{name}", "hunter2")
    write("code/other_dag.py", HEAD)
    source = Source.named("code/grade.py:score")
    assert pack(source, tmp_path / "code").listing == ["grade.py", "keys.py", "tokens.json"]

    for name, text in {"db.yaml": "db:\n  password: x", "etl.py": "DB_PASSWORD = 'x'\nprint(DB_PASSWORD)"}.items():
        path = write(f"code/{name}", text)
        with pytest.raises(InvalidInputError, match=f"The packed file {name} holds .* never reads"):
            pack(source, tmp_path / "code")
        path.unlink()


def test_a_large_folder_is_refused_unread(write, tmp_path):
    source = Source.named(f"{write('code/grade.py', 'def score(row, answer): pass')}:score")
    with (tmp_path / "code/weights.bin").open("wb") as file:
        file.truncate(1500 * 2**20)
    (tmp_path / "code/weights.bin").chmod(0)
    with pytest.raises(InvalidInputError, match=r"largest file is .*weights.bin, with 1,500 MiB"):
        pack(source, tmp_path / "code")


def test_a_pin_for_a_newer_glibc_is_refused_with_the_version_that_would_do(tmp_path):
    for version, platform in {"1.0": "manylinux2014", "1.1": "manylinux_2_17", "2.0": "manylinux_2_39"}.items():
        tag, info = f"py3-none-{platform}_x86_64", f"grader-{version}.dist-info"
        files = {
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: grader\nVersion: {version}\n".encode(),
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
            f"{info}/RECORD": b"",
        }
        (tmp_path / f"grader-{version}-{tag}.whl").write_bytes(zipped(files))
    with pytest.raises(InvalidInputError, match=r"glibc 2\.\d+, and grader==2.0 has .* would do is grader==1.1\."):
        Requirements.of(["--no-index", f"--find-links {tmp_path}", "grader==2.0"], tmp_path).install()


def test_only_what_the_function_uses_decides_its_version(from_dag):
    code = "LIMIT = {}\ndef score(row, answer): return LIMIT  # {}\nwith DAG('{}'): use(score)"
    first, edited_around, changed = (from_dag(code.format(*parts)).digest for parts in ("1aa", "1bb", "2aa"))
    assert first == edited_around != changed


def test_line_ends_and_the_checkouts_place_do_not_change_the_version(write):
    code = "def score(row, answer):\n    return 3\n"
    paths = write("a/rewards.py", code), write("b/rewards.py", code.replace("\n", "\r\n"))
    assert len({pack(Source.named(f"{path}:score")).digest for path in paths}) == 1


def test_requirements_and_the_files_that_they_name_decide_the_version(write, tmp_path):
    source = Source.named(f"{write('rewards.py', 'def score(row, answer): pass')}:score")
    digests = set()
    for lines, nested in [(["a==1"], ""), (["a==2"], ""), (["-r base.txt"], "a==1"), (["-r base.txt"], "a==2")]:
        write("base.txt", nested)
        digests.add(pack(source, None, Requirements.of(lines, tmp_path)).digest)
    assert len(digests) == 4


@pytest.mark.parametrize(
    ("target", "folder", "statement", "top"),
    [
        ("rewards.grade:score", "rewards", "from rewards.rules import size", "rewards/"),
        ("rewards.grade:score", "rewards", "from .rules import size", "rewards/"),
        (
            "include.rewards.grade:score",
            "include/rewards",
            "from . import rules; size = rules.size",
            "include/rewards/",
        ),
        ("code/grade.py:score", "code", "from rules import size", ""),
    ],
)
def test_a_folder_keeps_the_names_that_its_code_imports(write, tmp_path, target, folder, statement, top):
    write(f"{folder}/grade.py", f"{statement}\ndef score(row, answer): return size(answer)")
    write(f"{folder}/rules.py", "size = len")
    for left_out in (f"{folder}/.env", f"{folder}/.git/config", f"{folder}/__pycache__/a.pyc", "beside.py"):
        write(left_out, "hunter2")

    package = pack(Source.named(target), tmp_path / folder)

    assert reward_of(package) == 3
    assert package.listing[:2] == [f"{top}grade.py", f"{top}rules.py"]
    assert not any(b"hunter2" in content for content in package.files.values())
    with pytest.raises(InvalidInputError, match="Name the folder of your own modules in source_folder"):
        pack(Source.named(target))


def test_a_module_named_like_one_of_pythons_works_alone_and_is_refused_at_the_top_of_a_folder(write, tmp_path):
    source = Source.named(f"{write('code/math.py', 'def score(row, answer): return 3')}:score")
    assert reward_of(pack(source)) == 3
    with pytest.raises(InvalidInputError, match=r"math\.py in source_folder would hide"):
        pack(source, tmp_path / "code")


def test_a_link_out_of_the_folder_is_refused(write, tmp_path):
    write("code/rewards.py", "def score(row, answer): pass")
    (tmp_path / "code/keys").symlink_to(write("keys", "hunter2"))
    with pytest.raises(InvalidInputError, match="links to a place outside source_folder"):
        pack(Source.named("code/rewards.py:score"), tmp_path / "code")


def test_a_pin_in_a_file_that_a_named_file_names_decides_the_version(write, tmp_path):
    write("needs/reward.txt", "-r base.txt")
    digests = set()
    for pin in ("a==1", "a==2"):
        write("needs/base.txt", f"-c ../needs/reward.txt\n{pin}")
        digests.add(Requirements.of(["-r needs/reward.txt"], tmp_path).digest)
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("AIRFLOW_CONN_DB", "postgres://me:c0rrect%2Fhorse.battery@db/x", "password in the environment variable"),
        ("AIRFLOW_CONN_DB", '{"login": "me", "password": "c0rrect/horse.battery"}', "password in the environment"),
        (None, None, "a secret that Airflow masks"),
    ],
    ids=["URL", "JSON", "masker"],  # pytest puts the id in the environment.
)
@pytest.mark.parametrize("head", ["", HEAD], ids=["module", "DAG file"])
def test_a_secret_that_the_worker_knows_is_found_under_any_name(write, monkeypatch, head, variable, value, words):
    code = "DB = ('db', 'me', b'c0rrect/horse.battery')\ndef reward(row, answer):\n    return len(DB)\n"
    source = Source.of(runpy.run_path(str(write("grading.py", head + code)))["reward"])
    assert reward_of(pack(source)) == 3
    if variable:
        monkeypatch.setenv(variable, value)
    else:
        _secrets_masker().add_mask("c0rrect/horse.battery")

    try:
        with pytest.raises(InvalidInputError, match=words) as refused:
            pack(source, masked=masked_secrets())
    finally:
        _secrets_masker().reset_masker()

    assert "horse" not in str(refused.value)


def test_a_librarys_reward_is_packed_without_what_the_rest_of_its_module_imports(write, tmp_path, monkeypatch):
    write("rl_library/__init__.py", "")
    write("rl_library/text.py", "import pytest\ndef size(text):\n    return len(text)\n")
    rewards = """
        from .text import size
        def by_size(completions, **kwargs):
            return [size(each[0]["content"]) for each in completions]
        def by_source(solution_str, ground_truth):
            from . import text
            return text.size(solution_str)
        """
    write("rl_library/rewards.py", rewards)
    monkeypatch.syspath_prepend(tmp_path)
    library = importlib.import_module("rl_library.rewards")

    assert reward_of(pack(Source.of(library.by_size))) == 3
    with pytest.raises(InvalidInputError, match="imports rl_library, which Lambda would lack"):
        pack(Source.of(library.by_source))


def test_a_reward_that_imports_verl_is_told_to_pass_one_scorer():
    def dispatch(data_source, solution_str, ground_truth):
        from verl.utils.reward_score import gsm8k

        return gsm8k.compute_score(solution_str, ground_truth)

    with pytest.raises(InvalidInputError, match=r"imports verl, .* Pass one of its scorers"):
        pack(Source.of(dispatch))
