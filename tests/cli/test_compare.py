import pytest
from airflow.sdk import DAG

from airflow_agentrft import CustomizationHook, ModelEvaluationOperator
from airflow_agentrft.jobs.results.rows import ScoredRow, write_rows
from airflow_agentrft.registry.comparison_page import Comparison
from airflow_agentrft.registry.pairs import PairedRows
from tests.support.registry import defaults

#: Rows, better and worse in two of AWS's published MATH evaluations, before and after RLVR.
SUBTASKS = {"counting_and_probability": (474, 71, 29), "number_theory": (540, 96, 29)}


def write(uri, scores, s3=None, metric="exact_match"):
    rows = [
        ScoredRow(
            id=str(n), cluster=str(n), messages=[], answer="", scores={metric: score}, fields={"subtask": subtask}
        )
        for n, (subtask, score) in enumerate(scores)
    ]
    write_rows(rows, str(uri), s3)
    return uri


def sides():
    before, after = [], []
    for name, (rows, better, worse) in SUBTASKS.items():
        before += [(name, int(better <= n < better + worse)) for n in range(rows)]
        after += [(name, int(n < better)) for n in range(rows)]
    return before, after


@pytest.fixture
def files(tmp_path):
    return [write(tmp_path / name, scores) for name, scores in zip("ab", sides(), strict=True)]


def test_the_command_and_the_hook_give_the_paired_figures(agentrft, local_sagemaker, files):
    s3 = local_sagemaker.client("s3")
    uris = [write(f"{local_sagemaker.output_path}/{n}/agentrft-rows.jsonl", each, s3) for n, each in enumerate(sides())]

    found = agentrft("compare", *files, "--by", "subtask", "--json").json

    assert found == CustomizationHook(None).compare(uris[0], uris[1].rpartition("/")[0], by="subtask")
    assert (found["rows"], found["metrics"]["exact_match"]["better"]) == (1014, 167)
    figures = {name: each["metrics"]["exact_match"] for name, each in found["slices"]["subtask"].items()}
    assert {
        name: (round(each["gain"], 4), round(each["stderr"], 4), each["worse"]) for name, each in figures.items()
    } == {
        "counting_and_probability": (0.0886, 0.0207, 29),
        "number_theory": (0.1241, 0.0200, 29),
    }


def test_the_table_says_which_way_it_went(agentrft, files):
    line = " ".join(agentrft("compare", *reversed(files)).out.splitlines()[1].split())
    assert line == "exact_match 0.1647 0.0572 -0.107 -0.13 to -0.084 58 167 1014 worse"


@pytest.mark.parametrize(
    ("metric", "finding", "said"),
    [
        ("Refusal", "worse", "assuming that lower is better"),
        ("Harmfulness", "worse", "lower is better"),
        ("Stereotyping", "worse", "lower is better"),
        ("Politeness", "better", "assuming that higher is better"),
    ],
)
def test_a_rise_is_judged_by_the_metrics_direction_and_a_guess_is_said(agentrft, tmp_path, metric, finding, said):
    rising = [write(tmp_path / name, scores, metric=metric) for name, scores in zip("ab", sides(), strict=True)]

    shown = agentrft("compare", *rising, "--html", tmp_path / "page.html")

    assert shown.out.splitlines()[1].split()[-1] == finding
    assert f"{said.capitalize()}: {metric}." in shown.err
    assert f"<b>{finding}</b> <small>{said}</small>" in (tmp_path / "page.html").read_text()


def test_a_gates_direction_holds_for_the_other_lines_of_its_page():
    def side(score):
        scores = {"em": score, "Refusal": score}
        return [ScoredRow(id=str(n), cluster=str(n), messages=[], answer="", scores=scores) for n in range(20)]

    rows = PairedRows(side(0), side(1))

    _, refusal = Comparison.of(rows, "a", "b", only=rows.on("em"), lower_is_better={"Refusal": False}).lines

    assert (refusal.finding, refusal.direction) == ("better", "")


def test_two_jobs_are_compared_by_name(agentrft, run_in_memory, service):
    with DAG("scored", default_args=defaults(service)) as dag:
        for name, quality in {"before": 0.5, "after": 0.75}.items():
            ModelEvaluationOperator(task_id=name, model=service.add_package(quality=quality), benchmark="gpqa")
    run = run_in_memory(dag).check()

    found = agentrft(
        "compare", *(run[name].xcom["job_arn"].rpartition("/")[2] for name in ("before", "after")), "--json"
    )

    assert found.json["metrics"]["accuracy"]["gain"] == pytest.approx(0.25, abs=0.01)


def test_mistakes_are_named(agentrft, files, tmp_path):
    other = write(tmp_path / "c", sides()[0], metric="f1")
    assert "Their fields are: subtask" in agentrft("compare", *files, "--by", "lang").mistake(2)
    assert "no metric in common" in agentrft("compare", files[0], other).mistake(2)
    assert "nowhere" in agentrft("compare", files[0], tmp_path / "nowhere").mistake(2)
    assert "nowhere" in agentrft("compare", *files, "--html", tmp_path / "nowhere/page.html").mistake(2)
