"""The number of CPU threads: its default, and the engines that follow `threads`."""

import os

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info
from tiny_encoders import requires_int8

from sightrank import Reranker
from sightrank._util import threads
from sightrank.runtime import tensors

VERSION1_MEMBERSHIP = "5:memory:/pod/app\n4:cpu,cpuacct:/pod/app\n0::/\n"


def describe_version1_quota(cgroup_name, quota):
    directory = f"cpu,cpuacct/{cgroup_name}"
    return {f"{directory}/cpu.cfs_quota_us": f"{quota}\n", f"{directory}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected_limit"),
    [
        pytest.param("0::/\n", {"cpu.max": "150000 100000\n"}, 2, id="v2_rounds_up"),
        pytest.param("0::/\n", {"cpu.max": "max 100000\n"}, None, id="v2_unlimited"),
        pytest.param("0::/a/b\n", {"a/cpu.max": "300 100", "a/b/cpu.max": "800 100"}, 3, id="v2_ancestor"),
        pytest.param("0::/\n", {"cpu.max": ""}, None, id="v2_malformed"),
        pytest.param(VERSION1_MEMBERSHIP, describe_version1_quota("pod/app", 50000), 1, id="v1"),
        pytest.param(VERSION1_MEMBERSHIP, describe_version1_quota("", 400000), 4, id="v1_mounted_at_own_cgroup"),
        pytest.param(VERSION1_MEMBERSHIP, describe_version1_quota("pod/app", -1), None, id="v1_unlimited"),
    ],
)
def test_cgroup_limit(tmp_path, membership, files, expected_limit):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)

    assert threads.read_cgroup_limit(tmp_path / "membership", tmp_path) == expected_limit


@pytest.mark.parametrize(
    ("affinity", "cgroup_limit", "openmp_value", "expected_count"),
    [(8, None, "", 8), (8, 3, "4", 3), (8, None, "2,1", 2), (2, 4, "16", 2), (8, None, "0", 8), (8, None, "x", 8)],
)
def test_default_is_smallest_limit(monkeypatch, affinity, cgroup_limit, openmp_value, expected_count):
    monkeypatch.setattr(os, "process_cpu_count", lambda: affinity)
    monkeypatch.setattr(threads, "_get_process_cgroup_limit", lambda: cgroup_limit)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp_value)

    assert threads.get_default_thread_count() == expected_count


def get_engine_thread_counts():
    with tensors.use_device("cpu"):
        torch_count = torch.get_num_threads()
    blas_counts = {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}
    return {threads.get_thread_count(), torch_count, *blas_counts}


def test_threads_apply_until_reranker_is_closed():
    original_count = threads.get_thread_count()
    other_count = 1 if original_count > 1 else 2

    with Reranker(effort="low", threads=other_count):
        Reranker(effort="low").close()
        assert get_engine_thread_counts() == {other_count}

    assert threads.get_thread_count() == original_count
    assert max(get_engine_thread_counts()) == original_count


@requires_int8
def test_int8_outputs_are_independent_of_threads(default_reranker, disable_inference_cache):
    encoder = default_reranker.components.encoders.cross
    texts = ["Owls hunt at night.", "Herons eat fish. " * 20, "Yes"]
    scores = []
    loaded_properties = []

    for thread_count in (2, 1):
        with Reranker(effort="low", threads=thread_count):
            scores.append(encoder.score("owls", texts))
        compiled_model = encoder.engine._text_graph._requests[0].get_compiled_model()
        loaded_properties.append(compiled_model.get_property("INFERENCE_NUM_THREADS"))

    np.testing.assert_array_equal(*scores)
    assert loaded_properties[1] == 1
