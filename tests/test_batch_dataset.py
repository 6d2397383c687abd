"""`compat.torch.BatchDataset` in real loaders. The checks themselves are in `loader_checks.py`."""

import sys
from importlib.util import find_spec

import pytest
from helpers import python, write_store

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed"),
]
needs_torchdata = pytest.mark.skipif(
    not find_spec("torchdata"), reason="torchdata is not installed"
)


@pytest.fixture
def check(out):
    """A function that runs a check once for each tuple of arguments, on a small JPEG store."""

    def run(name, *cases, lengths=(14, 5, 21, 9)):
        write_store(out, lengths, codec={"observation/frame": "jpeg"})
        calls = [f"loader_checks.{name}(sys.argv[1], *{case!r})" for case in cases or [()]]
        python("\n".join(["import sys, loader_checks", *calls]), out)

    return run


def test_every_loop_gives_the_batches_of_a_plain_loop(check):
    check("epochs", (0, None, False), (1, "fork", True), (2, "fork", False), (3, "fork", True))


def test_spawned_workers_give_them_too(check):
    check("epochs", (2, "spawn", False), (2, "spawn", True))


def test_the_epoch_after_a_loop_that_was_left_does_not_depend_on_the_workers(check):
    check("leaving_early", (0, False), (2, False), (3, True))


def test_workers_agree_on_the_epoch_whenever_they_start(check):
    check("slow_workers_and_several_loaders")


def test_persistent_workers_follow_a_position_that_is_set_on_the_batches(check):
    check("following_the_batches")


def test_a_copy_is_independent_and_no_file_is_left(check):
    check("copies_and_files")


def test_a_worker_loads_and_transforms_only_its_own_batches(check):
    check("loading_only_what_is_yielded")


def test_a_batch_is_not_overwritten_while_it_waits_in_the_queue(check):
    check("queued_batches", lengths=[200])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_shared_memory_is_used_again_but_never_while_a_view_or_a_child_needs_it(check):
    check("large_batches", lengths=[90])


def test_wrong_uses_are_refused_with_the_remedy(check):
    check("refusals")


def test_a_large_nested_tensor_reaches_the_main_process(check):
    check("nested_tensors")


def test_a_transform_that_raises_stop_iteration_does_not_end_the_loop_silently(check):
    check("stopping_transform", (0,), (2,))


def test_a_deleted_temporary_file_is_explained(check):
    check("deleted_file", (0,), (1,))


@needs_torchdata
def test_a_loader_resumes_again_and_again(check):
    persistent = {"persistent_workers": True, "snapshot_every_n_steps": 3}
    check("resuming", (0, {}), (3, {}), (2, persistent))


@needs_torchdata
def test_a_loader_resumes_between_loops_with_or_without_set_epoch(check):
    check("resuming_between_loops", (0, False), (2, False), (2, True))


@needs_torchdata
def test_spawned_workers_resume_and_other_options_are_refused(check):
    check("resuming_under_spawn")


def test_replaytool_does_not_import_torch():
    python("import sys, replaytool.compat; assert 'torch' not in sys.modules")
