import json

import pytest

from fusedlib.errors import InputError
from fusedlib.evidence.audit import audit
from fusedlib.evidence.readers.labels import arm_of


def table(*labels, title=""):
    cells = [str(10 * n) for n in range(1, len(labels) + 1)]
    return f"{title}\nMetric|{'|'.join(labels)}\nOutput throughput|{'|'.join(cells)}\n\n"


def arms(found):
    metric = found.speed.metrics["output_throughput"]
    return metric.off, metric.on


def save(path, throughput, **more):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(json.dumps({"output_throughput": throughput, **more}))
    return path


@pytest.mark.parametrize(
    ("label", "arm"),
    [
        ("PR (rebased on main)", None),
        ("pre-PR", "off"),
        ("fused, no cudagraph", None),
        ("with fusion disabled", "off"),
        ("before this PR", "off"),
        ("w/o fusion", "off"),
        ("w/ fusion", "on"),
        ("kernel_on_run2", "on"),
        ("Results on H100", None),
        ("off vs on", None),
        ("AITER", None),
    ],
)
def test_words_name_an_arm_only_when_they_are_clear(label, arm):
    assert arm_of(label) == arm


def test_unclear_labels_are_listed_with_the_options_that_settle_them():
    with pytest.raises(InputError, match=r"(?s)--off and --on.*1: 'Triton'.*2: 'AITER asm'"):
        audit(table("Triton", "AITER asm"))


@pytest.mark.parametrize("options", [{"off": "aiter"}, {"on": "Triton"}, {"off": "2", "on": 1}])
def test_a_word_or_a_number_settles_the_arms(options):
    assert arms(audit(table("Triton", "AITER asm"), **options)) == (20, 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"off": "cuda"}, "matches no result"), ({"off": "k", "on": "b"}, "both match result 2")],
)
def test_a_wrong_choice_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        audit(table("k a", "k b"), **options)


def test_the_second_of_two_labels_is_the_other_arm_and_a_note_says_so():
    found = audit(table("AITER", "baseline"))
    assert arms(found) == (20, 10)
    assert "'AITER' is taken as on" in found.notes[0]


def test_different_variants_are_never_pooled_as_repeats():
    text = table("main_warmup", "main_steady", "feat_warmup", "feat_steady")
    with pytest.raises(InputError, match="cannot be told apart"):
        audit(text)
    found = audit(text, off="main_steady", on="feat_steady")
    assert arms(found) == (20, 40)
    assert "Left out: 2" in found.notes[0]


@pytest.mark.parametrize(
    "labels",
    [
        ("v0.36", "PR (rebased on main)"),
        ("fused", "fused v2"),
        ("no graphs", "with chunked prefill"),
        ("main", "last release"),
        ("main", "parent commit"),
        ("baseline", "reference"),
        ("fused", "ours"),
        ("PR", "follow-up"),
        ("DISABLE_FUSION=1", "DISABLE_FUSION=0"),
        ("skip_fusion on", "skip_fusion off"),
        ("v0.35", "v0.36", "PR"),
        ("baseline", "block 64", "block 128"),
    ],
)
def test_an_arm_is_never_guessed_from_part_of_a_label(labels):
    with pytest.raises(InputError, match="--off and --on"):
        audit(table(*labels))


def test_the_rest_of_a_chosen_label_tells_workloads_apart():
    text = table("V0 before", "V0 after", "V1 before", "V1 after")
    found = audit(text, off="before", on="after").comparisons
    assert {c.title: c.verdict.metrics["output_throughput"].on for c in found} == {
        "V0": 20,
        "V1": 40,
    }


def test_an_arm_holds_over_the_headings_under_it():
    block = "### Batch {}\nOutput throughput: {}\n"
    text = f"## Before\n{block}{block}## After\n{block}{block}".format(1, 10, 8, 50, 8, 55, 1, 20)
    ratios = {
        c.title: c.verdict.metrics["output_throughput"].ratio for c in audit(text).comparisons
    }
    assert ratios == pytest.approx({"Batch 1": 2, "Batch 8": 1.1})


def test_files_of_different_sizes_are_no_repeats(tmp_path):
    for n, name in enumerate(["off/bs1", "off/bs8", "on/bs1", "on/bs8"], 1):
        save(tmp_path / f"{name}.json", n)
    assert [(c.title, len(c.off)) for c in audit(tmp_path).comparisons] == [
        ("bs=1", 1),
        ("bs=8", 1),
    ]


def test_metadata_picks_an_arm_but_two_other_servers_are_not_one_arm(tmp_path):
    files = [save(tmp_path / f"{n}.json", n, engine=e) for n, e in enumerate("abc", 1)]
    with pytest.raises(InputError, match="They differ in engine"):
        audit(files, off="engine=a")
    assert arms(audit(files, off="engine=a", on="engine=c")) == (1, 3)


def test_tables_under_different_headings_are_different_comparisons():
    text = table("off", "on", title="Batch 8") + table("on", "off", title="Batch 64")
    ratios = {
        c.title: c.verdict.metrics["output_throughput"].ratio for c in audit(text).comparisons
    }
    assert ratios == pytest.approx({"Batch 8": 2, "Batch 64": 0.5})
    assert arms(audit(text, only="batch 64")) == (20, 10)


def test_a_plain_heading_outranks_the_prose_under_it():
    text = "Before\nrun with graphs\nOutput throughput: 1\nAfter\nno graphs\nOutput throughput: 2\n"
    assert arms(audit(text)) == (1, 2)


def test_a_flag_may_be_a_heading_but_a_command_is_not():
    text = "{} --fuse\nserve old/model --port 1\nOutput throughput: {}\n"
    assert arms(audit(text.format("with", 2) + text.format("without", 1))) == (1, 2)


def test_two_sources_are_off_then_on_unless_their_names_say_the_reverse(tmp_path):
    a, b = save(tmp_path / "main" / "a.json", 1), save(tmp_path / "main" / "b.json", 2)
    assert arms(audit(b, a)) == arms(audit(off=b, on=a)) == (2, 1)
    with pytest.raises(InputError, match="OFF comes first"):
        audit(save(tmp_path / "on.json", 1), save(tmp_path / "off.json", 2))
    with pytest.raises(InputError, match="cannot be told apart"):
        audit(tmp_path / "main")


def test_one_run_cannot_stand_in_both_arms(tmp_path):
    with pytest.raises(InputError, match="in both arms"):
        audit(tmp_path, save(tmp_path / "a.json", 1))


@pytest.mark.parametrize("undone", ["revert", "disabling fusion"])
def test_before_and_after_undoing_a_change_are_a_question(undone):
    with pytest.raises(InputError, match="cannot be told apart"):
        audit(table(f"before {undone}", f"after {undone}"))


def test_on_is_no_arm_under_a_title_that_negates_it():
    with pytest.raises(InputError, match="cannot be told apart"):
        audit("disable_fusion,output_throughput\non,1000\noff,800\n")


def test_arms_on_different_gpus_are_not_comparable():
    rows = "arm,GPU,output_throughput\noff,{},1000\non,8xH100,2000\n"
    assert audit(rows.format("8xA100")).speed.verdict == "not comparable"
    assert audit(rows.format("4xH100")).speed.verdict == "not comparable"
    assert audit(rows.format("8xH100")).speed.verdict == "inconclusive"


@pytest.mark.parametrize("status", ["crashed", "OOM (retried)"])
def test_a_run_that_is_marked_as_failed_is_not_judged(status):
    with pytest.raises(InputError, match="line 3: this run is marked"):
        audit(f"arm,output_throughput,status\noff,1000,ok\non,1300,{status}\n")
